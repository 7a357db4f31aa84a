# The extender fills this in, and renews it.
apiVersion: v1
kind: Secret
metadata: {name: gpuslice-webhook, namespace: gpuslice-system}
---
apiVersion: v1
kind: Service
metadata: {name: gpuslice-webhook, namespace: gpuslice-system}
spec:
  selector: {app.kubernetes.io/name: gpuslice-extender}
  ports:
    - {name: webhook, port: 443, targetPort: 8443}
---
# The match conditions keep every other pod away, so an outage stops only GPU pods and gangs.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: gpuslice}
webhooks:
  - name: pods.gpuslice.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    # A later webhook may add a GPU sidecar. For one that adds the whole request, the extender
    # keeps a copy of this webhook under a name that sorts last.
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 10
    clientConfig:
      service: {name: gpuslice-webhook, namespace: gpuslice-system, path: /admit}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    # HAMi's opt-out. The extender adds the same to namespaceSelector, which platforms edit too.
    objectSelector:
      matchExpressions: [{key: hami.io/webhook, operator: NotIn, values: [ignore]}]
    matchConditions:
      # With --no-manage-whole-gpu-pods, take 'nvidia.com/gpu' and 'amd.com/gpu' out of the second
      # list. Add the names in --resource-aliases and --time-slicing to it.
      # With --scheduler-name, put that name in the first line. The pattern of other schedulers
      # stands for those in --take-over-schedulers.
      - name: asks-for-a-gpu
        expression: >-
          object.spec.?schedulerName.orValue('') == 'gpuslice' ||
          object.metadata.?labels[?'scheduling.x-k8s.io/pod-group'].hasValue() ||
          object.spec.?schedulingGroup.hasValue() ||
          (object.spec.?schedulerName.orValue('').matches('^(volcano|kai-scheduler)$') &&
            object.metadata.?annotations.orValue({}).exists(key,
              key.matches('(^pod-|[.](k8s[.]io|volcano[.]sh)/)group-name$|-min-member$'))) ||
          (object.spec.?schedulerName.orValue('').matches('^(|default-scheduler|hami-scheduler|volcano|kai-scheduler)$') &&
            object.metadata.?annotations.orValue({}).exists(key,
              key in ['gpu-fraction', 'gpu-memory', 'gpu-fraction-num-devices'])) ||
          object.metadata.?annotations.orValue({}).exists(key,
            key.lowerAscii().startsWith('gpuslice.io/') ||
            key in ['gpumem', 'gpucores', 'nvidia.com/gpumem', 'nvidia.com/gpucores',
              'nvidia.com/gpumem-percentage', 'kueue.x-k8s.io/pod-group-total-count']) ||
          (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
            container.?resources.?limits.orValue({}).exists(key, key in [
              'gpuslice.io/share', 'gpuslice.io/gpus', 'gpuslice.io/gpumem', 'gpuslice.io/gpucores',
              'nvidia.com/gpumem', 'nvidia.com/gpumem-percentage', 'nvidia.com/gpucores',
              'nvidia.com/gpu', 'amd.com/gpu', 'amd.com/gpumem', 'amd.com/gpucores'])) ||
          object.spec.?resourceClaims.orValue([]).exists(claim, claim.name == 'gpuslice-ticket')
  # Admission moves a vendor's count limit into an annotation. Applying the pod's manifest again
  # would put it back, which the API server refuses, so it is taken out of that update too.
  - name: reapplied-pods.gpuslice.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 10
    clientConfig:
      service: {name: gpuslice-webhook, namespace: gpuslice-system, path: /admit}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
    matchConditions:
      - name: brings-a-moved-limit-back
        expression: >-
          'gpuslice.io/moved-limits' in oldObject.metadata.?annotations.orValue({}) &&
          (object.spec.containers + object.spec.?initContainers.orValue([])).map(each, each.?resources) !=
          (oldObject.spec.containers + oldObject.spec.?initContainers.orValue([])).map(each, each.?resources)
  # Keeps each agent to its own node's pods and their gangs. It changes nothing, and is here for
  # the certificate.
  - name: evictions.gpuslice.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 5
    clientConfig:
      service: {name: gpuslice-webhook, namespace: gpuslice-system, path: /evict}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/eviction], operations: [CREATE]}
    matchConditions:
      - name: by-an-agent
        expression: request.userInfo.username == 'system:serviceaccount:gpuslice-system:gpuslice-agent'
  # helm uninstall begins by creating this ConfigMap, and stops if pods still hold tickets.
  - name: uninstall.gpuslice.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 5
    clientConfig:
      service: {name: gpuslice-webhook, namespace: gpuslice-system, path: /uninstall}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [configmaps], operations: [CREATE]}
    objectSelector:
      matchLabels: {app.kubernetes.io/name: gpuslice-uninstall}
  # An edited request must keep within the LimitRanges, and must not cut into a neighbour's part.
  # On a pod that has its share, the webhook marks the edit as a resize.
  - name: edited-pods.gpuslice.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 10
    clientConfig:
      service: {name: gpuslice-webhook, namespace: gpuslice-system, path: /admit}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
    matchConditions:
      - name: changes-the-request
        expression: >-
          (has(object.spec.resourceClaims) || object.?status.?extendedResourceClaimStatus.hasValue() ||
            (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
              container.?resources.?limits.orValue({}).exists(key, key in ['gpuslice.io/share', 'gpuslice.io/steered']))) &&
          [object, oldObject].exists(pod, pod.metadata.?annotations.orValue({}).exists(key,
            object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key] &&
            key.matches('(?i)^((admission[.])?gpuslice[.]io/|(nvidia[.]com/)?gpu(mem|cores)|gpu-(fraction|memory$))') &&
            !(key in ['gpuslice.io/allocation', 'gpuslice.io/woken'])))
  # A command asks for a pass by trying to update the GPUAccessKey. The API server checks the
  # user's rights here, and the stored key in its call shows that the call is its own.
  - name: passes.gpuslice.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 3
    clientConfig:
      service: {name: gpuslice-webhook, namespace: gpuslice-system, path: /pass}
    rules:
      - {apiGroups: [gpuslice.io], apiVersions: ["*"], resources: [gpuaccesskeys], operations: [UPDATE]}
    matchConditions:
      # The empty namespace stands for all.
      - name: may-see-those-pods
        expression: >-
          request.dryRun && (
          authorizer.group('').resource('pods').namespace(
            object.metadata.?annotations[?'gpuslice.io/namespace'].orValue('')).check('list').allowed() ||
          authorizer.group('gpuslice.io').resource('fleet').check('get').allowed())
  # Warns if a controller can never make enough members for its gang. It changes and refuses nothing.
  - name: gangs.gpuslice.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 2
    clientConfig:
      service: {name: gpuslice-webhook, namespace: gpuslice-system, path: /admit-workload}
    rules:
      - {apiGroups: [apps], apiVersions: [v1], resources: [deployments, replicasets, statefulsets], operations: [CREATE, UPDATE]}
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs, cronjobs], operations: [CREATE, UPDATE]}
      - apiGroups: [jobset.x-k8s.io, leaderworkerset.x-k8s.io]
        apiVersions: ["*"]
        resources: [jobsets, leaderworkersets]
        operations: [CREATE, UPDATE]
    matchConditions:
      - name: may-be-a-gang
        expression: >-
          !object.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false)) &&
          (object.kind in ['JobSet', 'LeaderWorkerSet'] ||
            [object, object.spec.?jobTemplate.orValue(object).spec.template].exists(each,
              each.?metadata.?annotations.orValue({}).exists(key,
                key.matches('^gpuslice[.]io/gang-size$|-min-member$|^kai[.]scheduler/topology-'))))
  # Warns if evictions would use up a Job's backoffLimit. It changes and refuses nothing.
  - name: jobs.gpuslice.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 2
    clientConfig:
      service: {name: gpuslice-webhook, namespace: gpuslice-system, path: /admit-job}
    rules:
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [CREATE]}
      - {apiGroups: [batch], apiVersions: [v1], resources: [cronjobs], operations: [CREATE, UPDATE]}
    matchConditions:
      # The list of resources changes with the one for new pods.
      - name: asks-for-a-gpu
        expression: >-
          [object.spec.?jobTemplate.orValue(object).spec.template].exists(pod,
            pod.?metadata.?annotations.orValue({}).exists(key,
              key.matches('^(gpuslice[.]io/|(nvidia[.]com/)?gpu(mem|cores))')) ||
            (pod.spec.?schedulerName.orValue('').matches('^(|default-scheduler|hami-scheduler|gpuslice|volcano|kai-scheduler)$') &&
              pod.?metadata.?annotations.orValue({}).exists(key, key in ['gpu-fraction', 'gpu-memory'])) ||
            (pod.spec.containers + pod.spec.?initContainers.orValue([])).exists(container,
              container.?resources.?limits.orValue({}).exists(key, key in [
                'gpuslice.io/share', 'gpuslice.io/gpus', 'gpuslice.io/gpumem', 'gpuslice.io/gpucores',
                'nvidia.com/gpumem', 'nvidia.com/gpumem-percentage', 'nvidia.com/gpucores',
                'nvidia.com/gpu', 'amd.com/gpu', 'amd.com/gpumem', 'amd.com/gpucores'])))
      # Nobody reads the warnings that a controller gets.
      - name: has-no-controller
        expression: "!object.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false))"
