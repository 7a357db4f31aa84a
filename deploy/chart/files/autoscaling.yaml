# These exist only while pools are configured. The ConfigMap owns the placeholders, so they go too.
apiVersion: v1
kind: ConfigMap
metadata: {name: gpuslice-autoscaling, namespace: gpuslice-system}
---
# The lowest priority for which the cluster autoscaler adds a node.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: gpuslice-placeholder}
value: -10
preemptionPolicy: Never
description: For the pods that gpuslice makes for an autoscaler to see.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpuslice-placeholders, namespace: gpuslice-system}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpuslice-autoscaling], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpuslice-placeholders, namespace: gpuslice-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuslice-placeholders}
subjects:
  - {kind: ServiceAccount, name: gpuslice-extender, namespace: gpuslice-system}
---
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
