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
