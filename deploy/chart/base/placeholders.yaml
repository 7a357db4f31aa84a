# The agent's namespace admits privileged pods, so the right to create pods there is narrowed.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gpuslice-placeholders}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE, DELETE]}
  matchConditions:
    - name: by-the-extender
      expression: >-
        request.userInfo.username == 'system:serviceaccount:gpuslice-system:gpuslice-extender' &&
        request.namespace == 'gpuslice-system'
  validations:
    - expression: "(object == null ? oldObject : object).metadata.?labels[?'gpuslice.io/placeholder'].hasValue()"
      reason: Forbidden
      message: the extender may create and delete only placeholders
    - expression: >-
        object == null || (
        object.spec.?automountServiceAccountToken.orValue(true) == false &&
        object.spec.?serviceAccountName.orValue('default') == 'default' &&
        !has(object.spec.volumes) && !has(object.spec.initContainers) &&
        ![object.spec.?hostPID, object.spec.?hostIPC, object.spec.?hostNetwork].exists(each, each.orValue(false)) &&
        object.spec.containers.all(each, !has(each.envFrom) &&
          each.?env.orValue([]).all(variable, !has(variable.valueFrom)) &&
          each.?securityContext.?allowPrivilegeEscalation.orValue(true) == false &&
          !each.?securityContext.?capabilities.?add.hasValue()))
      reason: Forbidden
      message: a placeholder has no token, volume, secret or privilege
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpuslice-placeholders}
spec:
  policyName: gpuslice-placeholders
  validationActions: [Deny]
---
# No pod may preempt a holder, since the share would go on using that RAM.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: gpuslice-ram-holder}
value: 1000000000
preemptionPolicy: Never
description: For the pods with which gpuslice holds the RAM of shares on GPUs with unified memory.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpuslice-ram-holders, namespace: gpuslice-system}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpuslice-ram-holders, namespace: gpuslice-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuslice-ram-holders}
subjects:
  - {kind: ServiceAccount, name: gpuslice-extender, namespace: gpuslice-system}
