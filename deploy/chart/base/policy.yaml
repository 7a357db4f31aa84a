# The allocation is the only record of who holds a GPU. A Binding writes it, and only the extender
# may change it, for a resize.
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
  # Most updates are of the status alone, and these spare the API server a tenth of their cost.
  matchConditions:
    - name: changes-the-metadata
      expression: >-
        oldObject == null || object.metadata.?labels != oldObject.metadata.?labels ||
        object.metadata.?annotations != oldObject.metadata.?annotations
    - name: is-not-a-nomination
      expression: >-
        request.userInfo.username != 'system:serviceaccount:gpuslice-system:gpuslice-extender' ||
        request.?subResource.orValue('') != 'status' ||
        object.metadata.?annotations[?'scheduling.gpuslice.io/nominated'] == oldObject.metadata.?annotations[?'scheduling.gpuslice.io/nominated'] ||
        object.metadata.?annotations[?'gpuslice.io/allocation'] != oldObject.metadata.?annotations[?'gpuslice.io/allocation']
  validations:
    - expression: >-
        object.metadata.?annotations[?'gpuslice.io/allocation'] ==
        (oldObject == null ? optional.none() : oldObject.metadata.?annotations[?'gpuslice.io/allocation']) ||
        (request.userInfo.username == 'system:serviceaccount:gpuslice-system:gpuslice-extender' && oldObject != null &&
          [object, oldObject].all(pod, pod.metadata.?annotations[?'gpuslice.io/allocation'].hasValue()))
      reason: Forbidden
      message: >-
        gpuslice.io/allocation is written by the scheduler and cannot be set, changed or removed.
        For another share, change gpuslice.io/gpumem
    # HAMi writes its record before it binds the pod. Who may bind pods can restore one.
    - expression: >-
        !has(object.spec.nodeName) ||
        ['hami.io/vgpu-devices-allocated', 'hami.io/amd-devices-allocated'].all(key,
        object.metadata.?annotations[?key] ==
        (oldObject == null ? optional.none() : oldObject.metadata.?annotations[?key])) ||
        authorizer.group('').resource('pods').subresource('binding').namespace(request.namespace).check('create').allowed()
      reason: Forbidden
      message: >-
        HAMi's record of a pod's GPUs is written by its scheduler, and cannot be set, changed or
        removed on a pod that has a node
    # Kueue charges a pod once, and would not notice these edits.
    - expression: >-
        oldObject == null ||
        !(oldObject.metadata.?labels[?'kueue.x-k8s.io/managed'].hasValue() ||
          oldObject.metadata.?labels[?'kueue.x-k8s.io/podset'].hasValue() ||
          oldObject.metadata.?annotations[?'kueue.x-k8s.io/pod-suspending-parent'].hasValue() ||
          oldObject.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'kueue.x-k8s.io/admission')) ||
        !(object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
          container.?resources.?limits[?'gpuslice.io/share'].hasValue()) ||
        (['kueue.x-k8s.io/managed', 'kueue.x-k8s.io/podset'].all(key,
            !oldObject.metadata.?labels[?key].hasValue() ||
            object.metadata.?labels[?key] == oldObject.metadata.?labels[?key]) &&
          [object, oldObject].all(pod, pod.metadata.?annotations.orValue({}).all(key,
            object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key] ||
            !(key.matches('^(gpuslice[.]io/|nvidia[.]com/)?gpu(mem|cores|s$|s[.])|^gpu-(fraction|memory$)') || key in [
              'gpuslice.io/container', 'gpuslice.io/isolation', 'gpuslice.io/moved-limits',
              'admission.gpuslice.io/record', 'admission.gpuslice.io/resize', 'nvidia.com/vgpu-mode', 'kueue.x-k8s.io/pod-suspending-parent']))))
      reason: Forbidden
      message: >-
        Kueue charges a pod only once, so neither its GPU request nor Kueue's labels can change.
        For another share, create the pod anew
    - expression: >-
        oldObject != null ||
        object.metadata.?labels[?'hami.io/webhook'].orValue('') != 'ignore' ||
        !(object.metadata.labels.exists(key, key.matches('^kueue[.]x-k8s[.]io/(queue-name|managed|podset)$')) ||
          object.metadata.?annotations[?'kueue.x-k8s.io/pod-suspending-parent'].hasValue()) ||
        !(object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
          container.?resources.?limits[?'gpuslice.io/share'].hasValue())
      reason: Forbidden
      message: >-
        Kueue cannot charge a share that the webhook has not seen. Remove the label hami.io/webhook
    # The webhook gives a new ticket to every pod that comes with one under its usual name.
    - expression: >-
        oldObject != null || object.spec.?resourceClaims.orValue([]).all(claim,
          claim.name == 'gpuslice-ticket' ?
          object.metadata.?labels[?'hami.io/webhook'].orValue('') != 'ignore' &&
            claim.?resourceClaimName.orValue('').startsWith('gpuslice-ticket-') :
          !claim.?resourceClaimName.orValue('').startsWith('gpuslice-ticket-'))
      reason: Forbidden
      message: >-
        A ticket serves only the pod that gpuslice gave it to. Remove it from resourceClaims, and
        state gpuslice.io/gpumem
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpuslice-allocation}
spec:
  policyName: gpuslice-allocation
  validationActions: [Deny]
---
# The kubelet gives a claim only to the pods that it is reserved for. So this holds also for a pod
# that the webhook has not seen.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gpuslice-tickets}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        resources: [resourceclaims/status]
        operations: [UPDATE]
  matchConditions:
    - name: is-a-ticket
      expression: request.name.startsWith('gpuslice-ticket-')
  validations:
    - expression: >-
        request.userInfo.username == 'system:serviceaccount:gpuslice-system:gpuslice-extender' ||
        object.?status.?reservedFor.orValue([]).all(pod,
          oldObject.?status.?reservedFor.orValue([]).exists(holder, holder.uid == pod.uid))
      reason: Forbidden
      message: a ticket serves only the pod that gpuslice gave it to
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpuslice-tickets}
spec:
  policyName: gpuslice-tickets
  validationActions: [Deny]
---
# A pod's token names the node that it runs on.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gpuslice-agent}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [gpuslice.io]
        apiVersions: ["*"]
        resources: [gpunodes]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: by-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:gpuslice-system:gpuslice-agent'
  validations:
    - expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) ==
        [object.metadata.name]
      reason: Forbidden
      message: a gpuslice agent may write only the GPUNode of the node that its token names
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpuslice-agent}
spec:
  policyName: gpuslice-agent
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gpuslice-agent-slices}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        resources: [resourceslices]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: by-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:gpuslice-system:gpuslice-agent'
  variables:
    - name: spec
      expression: "(object == null ? oldObject : object).spec"
  validations:
    - expression: >-
        variables.spec.driver == 'gpu.gpuslice.io' &&
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) ==
        [variables.spec.?nodeName.orValue('')]
      reason: Forbidden
      message: a gpuslice agent may write only its own slices, of the node that its token names
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpuslice-agent-slices}
spec:
  policyName: gpuslice-agent-slices
  validationActions: [Deny]
---
# An owner must get its memory, although a spare pod has a disruption budget or no extender is up
# to approve the eviction.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gpuslice-agent-spare-pods}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status], operations: [UPDATE, DELETE]}
  matchConditions:
    - name: by-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:gpuslice-system:gpuslice-agent'
  validations:
    - expression: >-
        oldObject.spec.?priorityClassName.orValue('') == 'gpuslice-spare' &&
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) ==
        [oldObject.spec.?nodeName.orValue('')]
      reason: Forbidden
      message: a gpuslice agent may end only the spare pods of the node that its token names
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpuslice-agent-spare-pods}
spec:
  policyName: gpuslice-agent-spare-pods
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuslice-agent-spare-pods}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuslice-agent-spare-pods}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice-agent-spare-pods}
subjects:
  - {kind: ServiceAccount, name: gpuslice-agent, namespace: gpuslice-system}
