# How people and Prometheus get to read what they may. docs/concepts/security.md explains it.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuaccesskeys.gpuslice.io
spec:
  group: gpuslice.io
  scope: Cluster
  names: {kind: GPUAccessKey, plural: gpuaccesskeys, singular: gpuaccesskey}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: It signs the passes for gpuslice's ports. Delete it to get a new one.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [key]
              properties:
                key:
                  description: Whoever knows it can see all GPU pods and quotas.
                  type: string
                  maxLength: 64
                  # So only someone who knows the key can make an update succeed.
                  x-kubernetes-validations: [{rule: self == oldSelf, message: it cannot change}]
---
# None of this shows anything to someone who may list no pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuslice-user}
rules:
  # To ask for a pass. The update itself is always refused.
  - {apiGroups: [gpuslice.io], resources: [gpuaccesskeys], resourceNames: [gpuslice], verbs: [update]}
  # It names the extender's namespace.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [gpuslice]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuslice-user}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice-user}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpuslice-user, namespace: gpuslice-system}
rules:
  # To show the pass to the extender.
  - {apiGroups: [""], resources: [services/proxy], resourceNames: ["gpuslice-extender:metrics"], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpuslice-user, namespace: gpuslice-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuslice-user}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
---
# The extender keeps a pass for the ServiceMonitors here.
apiVersion: v1
kind: Secret
metadata: {name: gpuslice-metrics, namespace: gpuslice-system}
---
# Bind it to a Prometheus that uses no ServiceMonitor.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuslice-metrics-reader}
rules:
  - {nonResourceURLs: [/metrics], verbs: [get]}
