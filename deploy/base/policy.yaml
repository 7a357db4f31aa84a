# The allocation is the only record of who holds a card. A Binding writes it, and nothing else may.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gpuslice-allocation}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # An update of the status can change annotations too.
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods, pods/status]
        operations: [CREATE, UPDATE]
  validations:
    - expression: >-
        object.metadata.?annotations[?'gpuslice.io/allocation'] ==
        (oldObject == null ? optional.none() : oldObject.metadata.?annotations[?'gpuslice.io/allocation'])
      reason: Forbidden
      message: >-
        gpuslice.io/allocation is written by the scheduler and cannot be set, changed or removed.
        For another share, create the pod anew
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpuslice-allocation}
spec:
  policyName: gpuslice-allocation
  validationActions: [Deny]
