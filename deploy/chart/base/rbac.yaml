apiVersion: v1
kind: ServiceAccount
metadata: {name: gpuslice-extender, namespace: gpuslice-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuslice-extender}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods/binding], verbs: [create]}
  # To requeue a pending pod.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [gpuslice.io], resources: [gpunodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [resourcequotas, limitranges], verbs: [list, watch]}
  # To tell whether the scheduler's offer of a node still holds.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  # To tell in which zones a pod's volumes are.
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch]}
  # To count claims, to make tickets, and to tell whether a pod's claim is for a GPU.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list, watch, create]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [get, list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [get]}
  # To allocate tickets. Kubernetes asks for resourceclaims/binding from 1.36 on.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status, resourceclaims/binding], verbs: [patch]}
  # For the size of a gang, and how many of its members have succeeded.
  - apiGroups: [scheduling.k8s.io, scheduling.x-k8s.io, scheduling.volcano.sh, scheduling.run.ai]
    resources: [podgroups]
    verbs: [get, list, watch]
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  # To preempt.
  - {apiGroups: [""], resources: [pods/eviction, events], verbs: [create]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  # To reclaim a guarantee past a disruption budget. The chart leaves it out if that is turned off.
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  # To warn of a Job that preemption would fail.
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list, watch]}
  # To tell which have made their pods movable.
  - {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
  # To check who calls.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {apiGroups: [gpuslice.io], resources: [gpuaccesskeys], resourceNames: [gpuslice], verbs: [get]}
  - {apiGroups: [gpuslice.io], resources: [gpuaccesskeys], verbs: [create]}
  # To publish the webhook's certificate.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [gpuslice]
    verbs: [get, patch]
  # To keep the copy of the webhook that is called last.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [zzzzzz-gpuslice]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuslice-extender}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice-extender}
subjects:
  - {kind: ServiceAccount, name: gpuslice-extender, namespace: gpuslice-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpuslice-extender, namespace: gpuslice-system}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [gpuslice-webhook, gpuslice-metrics], verbs: [get, patch]}
  # To tell the Prometheus Operator that the pass in that Secret is new.
  - apiGroups: [monitoring.coreos.com]
    resources: [servicemonitors]
    resourceNames: [gpuslice-agent, gpuslice-extender]
    verbs: [patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [gpuslice-extender]
    verbs: [get, patch]
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpuslice-moves], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpuslice-history], verbs: [get, patch]}
  # To read the agents for the web page.
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpuslice-extender, namespace: gpuslice-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuslice-extender}
subjects:
  - {kind: ServiceAccount, name: gpuslice-extender, namespace: gpuslice-system}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpuslice-agent, namespace: gpuslice-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuslice-agent}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [gpuslice.io], resources: [gpunodes], verbs: [get, list, watch, create, patch]}
  # To tell whether all of an idle gang may go.
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  # For the idle timeouts of its own pods' namespaces.
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  # To check who calls.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {apiGroups: [gpuslice.io], resources: [gpuaccesskeys], resourceNames: [gpuslice], verbs: [get]}
  # For tickets, and for the mode dra.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuslice-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice-agent}
subjects:
  - {kind: ServiceAccount, name: gpuslice-agent, namespace: gpuslice-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpuslice-agent, namespace: gpuslice-system}
rules:
  # To ask other agents whether the rest of an idle pod's gang is busy.
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpuslice-agent, namespace: gpuslice-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuslice-agent}
subjects:
  - {kind: ServiceAccount, name: gpuslice-agent, namespace: gpuslice-system}
---
# Bind it to those who may see the whole fleet, with the names of all pods that have a GPU.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuslice-viewer}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list]}
  - {apiGroups: [gpuslice.io], resources: [gpunodes], verbs: [get, list, watch]}
  # No such object exists. The right gets its holder a pass for all namespaces.
  - {apiGroups: [gpuslice.io], resources: [fleet], verbs: [get]}
  # To tell which namespaces borrow, and how large a gang is.
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list]}
  - apiGroups: [scheduling.k8s.io, scheduling.x-k8s.io, scheduling.volcano.sh, scheduling.run.ai]
    resources: [podgroups]
    verbs: [get]
  # To tell whether a claim is for a GPU.
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [get]}
