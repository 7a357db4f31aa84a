# Warns at kubectl apply about what looks like a GPU request and is not honoured. It runs inside
# the API server, so it refuses nothing and slows nothing when gpuslice is down.
# gpuslice/explain/ignored_requests.py does the same for doctor and fit, and a test keeps the two alike.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gpuslice-warnings}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: ["*"], apiVersions: ["*"], resources: ["*"], operations: [CREATE, UPDATE], scope: Namespaced}
      - {apiGroups: [""], apiVersions: [v1], resources: [namespaces], operations: [CREATE, UPDATE]}
    # Kinds that are written often, and hold no pod template.
    excludeResourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        resources: [bindings, configmaps, endpoints, events, persistentvolumeclaims, secrets, serviceaccounts, services]
        operations: ["*"]
      - apiGroups:
          - authorization.k8s.io
          - coordination.k8s.io
          - discovery.k8s.io
          - events.k8s.io
          - networking.k8s.io
          - rbac.authorization.k8s.io
          - resource.k8s.io
          - storage.k8s.io
        apiVersions: ["*"]
        resources: ["*"]
        operations: ["*"]
  matchConditions:
    # Pods are many, so most must stop here. The webhook warns about those that it admits, and
    # nobody reads the warnings that a controller gets.
    - name: may-need-a-warning
      expression: >-
        !(oldObject == null && object.?kind.orValue('') == 'Pod' &&
          object.metadata.?annotations[?'admission.gpuslice.io/record'].hasValue()) &&
        !object.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false)) &&
        (object.?kind.orValue('') != 'Pod' ||
          object.metadata.?annotations.orValue({}).exists(key, key.matches('(?i)gpu')) ||
          object.metadata.?labels.orValue({}).exists(key, key.matches('(?i)gpu')) ||
          (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
            container.?resources.?limits.orValue({}).exists(key, key.matches('(?i)gpu|vcuda'))))
  variables:
    # The names in the extender's --resource-aliases.
    - name: aliases
      expression: "['']"
    - name: isPod
      expression: request.kind.group == '' && request.kind.kind == 'Pod'

    # Pod templates, up to three levels below the spec.
    - name: spec
      expression: >-
        dyn(object).?spec.?rayClusterSpec.or(dyn(object).?spec.?rayClusterConfig)
        .or(dyn(object).?spec.?workflowSpec).or(dyn(object).?spec).orValue({})
    - name: fields
      expression: variables.spec.map(key, variables.spec[key])
    - name: groups
      expression: >-
        variables.fields.filter(field, type(field) == list || type(field) == map)
        .map(field, (type(field) == list ? field : field.map(key, field[key]))
          .filter(each, type(each) == map && ('template' in each || 'container' in each || 'script' in each)))
        .filter(group, size(group) > 0)
    - name: holders
      expression: >-
        [variables.spec] + variables.fields.filter(field, type(field) == map) +
        variables.groups[?0].orValue([]) + variables.groups[?1].orValue([]) + variables.groups[?2].orValue([])
    - name: inner
      expression: >-
        (variables.holders.map(each, dyn(each.?template.or(each.?jobTemplate).or(each.?podTemplate).or(each.?leaderTemplate).orValue({}))) +
        variables.holders.map(each, dyn(each.?workerTemplate.orValue({}))))
        .filter(each, type(each) == map && type(each.?spec.orValue(0)) == map)
    # The last two lines are for the templates of Argo Workflows.
    - name: templates
      expression: >-
        variables.isPod ? [dyn(object)] :
        (variables.inner + variables.inner.map(each, each.spec.?template.orValue({})))
        .filter(each, each.?spec.?containers.hasValue()) +
        variables.holders.filter(each, each.?container.or(each.?script).?image.hasValue())
        .map(each, dyn({'metadata': dyn(each.?metadata.or(variables.spec.?podMetadata).orValue({})),
          'spec': dyn({'containers': [each.?container.or(each.?script).value()]})}))
    # The metadata that is not a pod's.
    - name: outer
      expression: >-
        variables.isPod || (size(variables.templates) == 0 && request.kind.kind != 'Namespace') ? [] :
        [dyn(object.metadata)] + variables.inner.filter(each, !has(each.spec.containers)).map(each, each.?metadata.orValue({}))

    # CEL cannot flatten a list of lists, so the keys are joined and split.
    - name: outerAnnotations
      expression: variables.outer.map(each, each.?annotations.orValue({}).map(key, key).join(' ')).join(' ').split(' ')
    - name: labels
      expression: >-
        (variables.outer + variables.templates.map(each, each.?metadata.orValue({})))
        .map(each, each.?labels.orValue({}).map(key, key).join(' ')).join(' ').split(' ')
    - name: annotationsOf
      expression: variables.templates.map(each, each.?metadata.?annotations.orValue({}))
    - name: annotations
      expression: variables.annotationsOf.map(each, each.map(key, key).join(' ')).join(' ').split(' ')
    - name: resourcesOf
      expression: >-
        variables.templates.map(each, {
          'annotations': each.?metadata.?annotations.orValue({}).map(key, string(key)),
          'limits': (each.spec.containers + each.spec.?initContainers.orValue([]))
            .map(container, container.?resources.?limits.orValue({}).map(key, key).join(' ')).join(' ').split(' ')})
    - name: resources
      expression: variables.resourcesOf.map(each, each.limits.join(' ')).join(' ').split(' ')

    - name: options
      expression: "'vendor|model|exclude-model|gpu-id|isolation|policy|limiter|container|links|gang|gang-size|gang-within|gang-near|gang-timeout'"
    - name: amount
      expression: "'v?gpu[-_.]?(mem(ory)?|ram|cores?|fraction)([-_.]?(limit|percent(age)?|ratio|num-devices))?'"
    - name: likeAKey
      expression: >-
        '(?i)^((.*[/.])?' + variables.amount + '|(nvidia|amd)[.]com/v?gpus?' +
        '|gpu[-_]?slices?([.-][a-z]+)?[/.]((gpu|mem|core|gang).*|' + variables.options + '))$'
    - name: weight
      expression: "'(?i)w[ei]+[gh]+t'"
    - name: parent
      expression: "'(?i)par+[ae]nt|department'"
    - name: likeATeamKey
      expression: >-
        '(?i)gpu[-_]?slice.*(g[ua]+r+[ae]+nt|' + variables.weight + '|' + variables.parent + ')' +
        '|g[ua]+r+[ae]+nt[a-z]*[-_.]?' + variables.amount + '([.].+)?$'
    - name: likeAResource
      expression: >-
        '(?i)^(.*/(' + variables.amount + '|vgpus?|gpus)|(.*[.])?gpu-?slices?[.][a-z]+/(gpu|mem|core).*' +
        '|(.*[.])?(volcano[.]sh|koordinator[.]sh|aliyun[.]com|tencent[.]com)/.*(gpu|vcuda).*)$'
    - name: amountKey
      expression: "'^(gpuslice[.]io/(gpumem|gpumem-limit|gpucores|gpus)([.].+)?|(nvidia[.]com/)?gpu(mem|cores))$'"
    - name: read
      expression: >-
        variables.amountKey + '|^(nvidia[.]com/gpumem-percentage|gpuslice[.]io/(movable|idle-timeout|' + variables.options + '))$'
    - name: enforced
      expression: >-
        ['gpuslice.io/gpus', 'gpuslice.io/gpumem', 'gpuslice.io/gpucores', 'nvidia.com/gpu', 'nvidia.com/gpumem',
        'nvidia.com/gpucores', 'amd.com/gpu', 'amd.com/gpumem', 'amd.com/gpucores'] + variables.aliases
    - name: managed
      expression: variables.enforced + ['nvidia.com/gpumem-percentage', 'gpuslice.io/share', 'gpuslice.io/steered']

    # Each finding is its text, and the key whose right spelling ends it, if one does.
    # The test for "gpu" spares most keys a pattern that would be compiled for each.
    - name: onTheWrongObject
      expression: >-
        variables.outerAnnotations.filter(key, key.lowerAscii().contains('gpu') &&
          (key.matches(variables.likeAKey) || key.matches(variables.read)) && !(key in variables.annotations) &&
          !key.matches(variables.likeATeamKey) &&
          !(request.kind.kind == 'Namespace' && key in ['gpuslice.io/movable', 'gpuslice.io/idle-timeout']))
        .map(key, ['the annotation ' + key + ' has no effect on a ' + request.kind.kind + '. Put it on the pod or its template', ''])
    - name: ofTeams
      expression: >-
        (variables.outerAnnotations + variables.annotations)
        .filter(key, key.lowerAscii().contains('gpu') && key.matches(variables.likeATeamKey) && !key.matches(variables.amountKey))
        .map(key, ['the annotation ' + key + ' has no effect here. A ' +
          (key.matches(variables.weight) ? 'weight' : key.matches(variables.parent) ? 'parent' : 'guarantee') +
          ' belongs on a ResourceQuota', ''])
    - name: inLabels
      expression: >-
        variables.labels.filter(key, key.lowerAscii().contains('gpu') && key.matches(variables.likeAKey))
        .map(key, ['the label ' + key + ' asks for no GPU. Write the pod annotation ', key])
    - name: gpuAnnotations
      expression: >-
        variables.annotations.filter(key, key.lowerAscii().contains('gpu') && !(key in
        ['gpuslice.io/allocation', 'gpuslice.io/moved-limits', 'gpuslice.io/woken', 'admission.gpuslice.io/record']))
    - name: amounts
      expression: variables.gpuAnnotations.filter(key, key.matches(variables.amountKey))
    - name: unclear
      expression: >-
        variables.amounts.filter(key, variables.annotationsOf.exists(each, key in each && !(
          key.matches('(^|/)gpucores') ? each[key].trim().matches('^[+]?0*([0-9]{1,2}|100|1[eE][012]) *%?$') :
          key.matches('/gpus') ? each[key].trim().matches('^[+]?0*[1-9][0-9]{0,2}$') :
          each[key].trim().matches('^[+]?[0-9]+([.][0-9]+)?([eE][0-9]+)? *(%|M|(?i:[kgt]i?b?|mib?|mb|b))?$') &&
            !each[key].trim().matches('^[+]?([0-9]+[.][0-9]+|[0.]+[^0-9.]*)$'))))
        .map(key, ['the value of ' + key + ' is unclear, so the pod is refused. Write, for example, ',
          key.find('gpu(mem-limit|mem|cores|s\\b)')])
    # For a pod, the webhook says this.
    - name: ofGangs
      expression: >-
        variables.isPod ? [] :
        variables.annotationsOf.filter(each, 'gpuslice.io/gang-size' in each &&
          !each['gpuslice.io/gang-size'].trim().matches('^[+]?0*([1-9][0-9]{0,2}|10[01][0-9]|102[0-4]|1k)$'))
        .map(each, ['the value of gpuslice.io/gang-size is unclear, so the pod is refused. ' +
          'Write, for example, gpuslice.io/gang-size: "6"', '']) +
        variables.templates.map(each, each.?metadata.orValue({})).filter(each,
          each.?annotations[?'gpuslice.io/gang'].hasValue() && !each.?labels[?'scheduling.x-k8s.io/pod-group'].hasValue() &&
          !each.annotations.exists(key, key in ['gpuslice.io/gang-size', 'kueue.x-k8s.io/pod-group-total-count']))
        .map(each, ['the gang has no size, so the pod is refused. Add gpuslice.io/gang-size', ''])
    - name: unread
      expression: >-
        variables.gpuAnnotations.filter(key, !(key in variables.amounts) && !key.matches(variables.read) &&
          (key.lowerAscii().startsWith('gpuslice.io/') || key.matches(variables.likeAKey)) &&
          !key.matches(variables.likeATeamKey))
        .map(key, ['gpuslice does not read the annotation ' + key + '. Write ', key])
    - name: inResources
      expression: >-
        variables.resources.filter(key, key.contains('/') && !(key in variables.managed) && key.matches(variables.likeAResource))
        .map(key, ['gpuslice does not read the resource ' + key + '. Write the pod annotation ', key])
    # For a pod, the webhook says this.
    - name: beside
      expression: >-
        variables.isPod ? [] : variables.resourcesOf.filter(each,
          each.annotations.exists(key, key in variables.gpuAnnotations && key.matches(variables.read)) ||
          each.limits.exists(key, key.matches('^(gpuslice[.]io/(share|gpus)|(gpuslice[.]io|nvidia[.]com|amd[.]com)/gpu(mem(-percentage)?|cores))$')))
        .map(each, each.limits.join(' ')).join(' ').split(' ')
        .filter(key, key.contains('/') && !(key in variables.managed) && !key.matches(variables.likeAResource) &&
          key.matches('(?i)gpu|vcuda|nvidia[.]com/mig-|amd[.]com/[cdqst]px|ascend|/v?mlu|/dcu'))
        .map(key, ['gpuslice does not manage ' + key + ', so the pod waits for a node that offers both it and a share. Keep one of them', ''])
    - name: notCharged
      expression: >-
        request.kind.kind == 'Deployment' ||
        !variables.outer.exists(each, each.?labels[?'kueue.x-k8s.io/queue-name'].hasValue()) ? [] :
        variables.resourcesOf.filter(each, each.annotations.exists(key, key in variables.amounts) &&
          !each.limits.exists(key, key.endsWith('/gpumem') || (key != '' && key in variables.aliases)))
        .map(each, ['Kueue does not charge a ' + request.kind.kind + ' for annotations, so its pods are refused. ' +
          'Write the resource limit gpuslice.io/gpumem: 4Gi', ''])
    - name: notAdmitted
      expression: >-
        !variables.isPod || 'admission.gpuslice.io/record' in variables.annotations ||
        'gpuslice.io/share' in variables.resources || has(dyn(object).spec.resourceClaims) ? [] :
        (variables.amounts + variables.gpuAnnotations.filter(key, key == 'gpuslice.io/gang-size'))
        .map(key, ['the annotation ' + key + ' has no effect, since gpuslice did not admit the pod. ' +
          'Create the pod with it, outside ignoredNamespaces and without hami.io/webhook: ignore', ''])
    - name: inQuota
      expression: >-
        request.kind.kind != 'ResourceQuota' ? [] : variables.spec.?hard.orValue({}).map(key, string(key)).filter(key,
          [key.substring(size(key.find('^(limits|requests)[.]')))].exists(resource,
          !(resource in variables.enforced + ['gpuslice.io/gpu', 'nvidia.com/gpus', 'amd.com/gpus']) &&
          !resource.matches('^gpuslice[.]io/(gpumem|gpucores|gpus?)[.].') &&
          (resource.matches(variables.likeAResource) || resource.matches(variables.likeAKey) ||
            resource.matches('/gpu(mem|cores)[.]'))))
        .map(key, ['gpuslice does not enforce ' + key + '. Write limits.', key])
    - name: onQuota
      expression: >-
        request.kind.kind != 'ResourceQuota' ? [] : object.metadata.?annotations.orValue({}).map(key, string(key)).filter(key,
          !key.matches('^gpuslice[.]io/(weight|parent|guaranteed-gpu(mem|cores)([.].+)?)$') &&
          (key.lowerAscii().startsWith('gpuslice.io/') || key.matches(variables.likeATeamKey)))
        .map(key, ['gpuslice does not read the annotation ' + key + ' on a ResourceQuota. Write gpuslice.io/' +
          (key.matches(variables.weight) ? 'weight' : key.matches(variables.parent) ? 'parent' :
            'guaranteed-' + (key.matches('(?i)core') ? 'gpucores' : 'gpumem') + (key.matches('[0-9]') ? '.MODEL' : '')), ''])
    - name: inLimitRange
      expression: >-
        request.kind.kind != 'LimitRange' ? [] : variables.spec.?limits.orValue([])
        .map(item, item.filter(field, field != 'type').map(field, item[field].map(key, key).join(' ')).join(' '))
        .join(' ').split(' ')
        .filter(key, !(key in variables.managed) && (key.matches(variables.likeAResource) || key.matches(variables.likeAKey)))
        .map(key, ['gpuslice does not enforce ' + key + '. Write ', key])

    - name: found
      expression: >-
        variables.onTheWrongObject + variables.ofTeams + variables.inLabels + variables.unclear +
        variables.ofGangs + variables.unread + variables.inResources + variables.beside +
        variables.notCharged + variables.notAdmitted + variables.inQuota + variables.onQuota +
        variables.inLimitRange
    # The first whose pattern is found in the key.
    - name: spellings
      expression: >-
        [['gang.*name', 'gpuslice.io/gang', ': "train"'],
        ['gang', 'gpuslice.io/gang-size', ': "6"'],
        ['num|count|gpus?([.-][a-z]*[0-9].*)?$', 'gpuslice.io/gpus', ': "2"'],
        ['fraction|percent|ratio', 'gpuslice.io/gpumem', ': "50%"'],
        ['mem.*limit', 'gpuslice.io/gpumem', '-limit: "8Gi"'],
        ['mem|ram', 'gpuslice.io/gpumem', ': "4Gi"'],
        ['core', 'gpuslice.io/gpucores', ': "30"'],
        ['', 'gpuslice.io/gpumem', ', /gpucores, /gpus or /' + variables.options.replace('|', ', /')]]
    - name: messages
      expression: >-
        variables.found.map(each, each[0] + (each[1] == '' ? '' : [each[1].lowerAscii().find('[^/]*$')].map(word,
          word.matches('(' + variables.options + ')$') ? 'gpuslice.io/' + word.find('(' + variables.options + ')$') :
          variables.spellings.filter(rule, word.matches(rule[0])).map(rule,
            rule[1] + (!each[0].contains('not enforce') ? rule[2] :
              request.kind.kind == 'ResourceQuota' && word.matches('[0-9]') ? '.MODEL' : ''))[0])[0]))
  validations:
    - expression: size(variables.found) == 0
      messageExpression: variables.messages[0]
    - expression: size(variables.found) < 2 || variables.messages.all(each, each == variables.messages[0])
      messageExpression: variables.messages.filter(each, each != variables.messages[0])[0]
    - expression: >-
        size(variables.found) < 3 || [variables.messages.filter(each, each != variables.messages[0])]
        .all(rest, rest.all(each, each == rest[0]))
      messageExpression: >-
        [variables.messages.filter(each, each != variables.messages[0])]
        .map(rest, rest.filter(each, each != rest[0])[0])[0]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpuslice-warnings}
spec:
  policyName: gpuslice-warnings
  validationActions: [Warn]
