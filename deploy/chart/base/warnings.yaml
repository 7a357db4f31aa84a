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
    # The names in the extender's --resource-aliases, and nvidia.com/gpu.shared if --time-slicing has it.
    - name: aliases
      expression: "['']"
    # A pattern for those in its --take-over-schedulers.
    - name: takenOver
      expression: "''"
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
    - name: labelsOf
      expression: (variables.outer + variables.templates.map(each, each.?metadata.orValue({}))).map(each, each.?labels.orValue({}))
    - name: labels
      expression: variables.labelsOf.map(each, each.map(key, key).join(' ')).join(' ').split(' ')
    - name: annotationsOf
      expression: variables.templates.map(each, each.?metadata.?annotations.orValue({}))
    - name: annotations
      expression: variables.annotationsOf.map(each, each.map(key, key).join(' ')).join(' ').split(' ')
    - name: resourcesOf
      expression: >-
        variables.templates.map(each, {
          'scheduler': dyn(each.spec.?schedulerName.orValue('')),
          'annotations': dyn(each.?metadata.?annotations.orValue({})),
          'containers': dyn((each.spec.containers + each.spec.?initContainers.orValue([]))
            .map(container, container.?resources.?limits.orValue({}))),
          'limits': dyn((each.spec.containers + each.spec.?initContainers.orValue([]))
            .map(container, container.?resources.?limits.orValue({}).map(key, key).join(' ')).join(' ').split(' '))})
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
        variables.amountKey + '|^(nvidia[.]com/gpumem-percentage|gpuslice[.]io/(movable|idle-timeout|idle-action|spare|compute-priority|' +
        variables.options + ')|gpu-memory|gpu-fraction(-num-devices|-container-name)?)$'
    - name: ourSchedulers
      expression: "'^(|default-scheduler|hami-scheduler|gpuslice(-tickets)?|' + variables.takenOver + ')$'"
    - name: enforced
      expression: >-
        ['gpuslice.io/gpus', 'gpuslice.io/gpumem', 'gpuslice.io/gpucores', 'nvidia.com/gpu', 'nvidia.com/gpumem',
        'nvidia.com/gpucores', 'amd.com/gpu', 'amd.com/gpumem', 'amd.com/gpucores'] + variables.aliases
    - name: managed
      expression: variables.enforced + ['nvidia.com/gpumem-percentage', 'gpuslice.io/share', 'gpuslice.io/steered']

    # Each finding is its text, and the key and value whose right spelling ends it, if one does.
    # The test for "gpu" spares most keys a pattern that would be compiled for each.
    - name: onTheWrongObject
      expression: >-
        variables.outerAnnotations.filter(key, key.lowerAscii().contains('gpu') &&
          (key.matches(variables.likeAKey) || key.matches(variables.read)) && !(key in variables.annotations) &&
          !key.matches(variables.likeATeamKey) &&
          !(request.kind.kind == 'Namespace' && key in ['gpuslice.io/movable', 'gpuslice.io/idle-timeout', 'gpuslice.io/idle-action']))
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
        .map(key, ['the label ' + key + ' asks for no GPU. Write the pod annotation ', key,
          string(variables.labelsOf.filter(each, key in each)[0][key])])
    - name: inKaiQueues
      expression: >-
        ['kai.scheduler/queue', 'runai/queue'].filter(key, key in variables.labels && variables.resourcesOf.exists(each,
          each.scheduler.matches(variables.ourSchedulers) &&
          (each.annotations.exists(other, other.contains('gpu')) || each.limits.exists(other, other.contains('gpu')))))
        .map(key, ['gpuslice does not read the label ' + key + ', since its teams are namespaces. Run the pod in a namespace for ' +
          string(variables.labelsOf.filter(each, key in each)[0][key]) +
          ", and write that queue's quota as gpuslice.io/guaranteed-gpumem on a ResourceQuota there", ''])
    - name: gpuAnnotations
      expression: >-
        variables.annotations.filter(key, key.lowerAscii().contains('gpu') && !(key in
        ['gpuslice.io/allocation', 'gpuslice.io/moved-limits', 'gpuslice.io/woken',
          'admission.gpuslice.io/record', 'scheduling.gpuslice.io/nominated']))
    # Each template with KAI's amounts, and why they do not count.
    - name: kai
      expression: >-
        variables.resourcesOf.filter(each, !('admission.gpuslice.io/record' in each.annotations))
        .map(each, {'of': dyn(each), 'keys': dyn(['gpu-fraction', 'gpu-memory', 'gpu-fraction-num-devices'].filter(key, key in each.annotations))})
        .filter(each, size(each.keys) > 0)
        .map(each, {'of': each.of, 'keys': each.keys, 'unread': dyn(
          !each.of.scheduler.matches(variables.ourSchedulers) ?
            'gpuslice reads ' + string(each.keys[0]) + ' only if the pod names no scheduler, or if the value takeOverSchedulers lists ' + string(each.of.scheduler) :
          [each.of.annotations, each.of.limits].exists(keys, keys.exists(key,
            key.matches('^((gpuslice[.]io|nvidia[.]com|amd[.]com)/)?gpumem(-percentage|[.].+)?$'))) ?
            string(each.keys[0]) + ' is ignored, since the pod also states a gpumem. Keep one of them' : '')})
    - name: ofKai
      expression: >-
        variables.kai.filter(each, each.unread != '' || ('gpu-fraction' in each.keys) == ('gpu-memory' in each.keys) ||
          each.of.containers.exists(limits, string(limits[?'nvidia.com/gpu'].orValue('0')) != '0'))
        .map(each, [each.unread != '' ? string(each.unread) :
          "a pod in KAI's syntax needs one of gpu-fraction and gpu-memory, and no nvidia.com/gpu, so the pod is refused", ''])
    - name: amounts
      expression: >-
        variables.gpuAnnotations.filter(key, key.matches(variables.amountKey) ||
          variables.kai.exists(each, each.unread == '' && key in each.keys))
    - name: unclear
      expression: >-
        variables.amounts.map(key, [key] + variables.annotationsOf.filter(each, key in each).map(each, string(each[key]).trim())
          .filter(text, !(
            key.matches('(^|/)gpucores') ? text.matches('^[+]?0*([0-9]{1,2}|100|1[eE][012]) *%?$') :
            key.matches('/gpus|-devices$') ? text.matches('^[+]?0*[1-9][0-9]{0,2}$') :
            key == 'gpu-fraction' ? text.matches('^[+]?(0*[.][0-9]*[1-9][0-9]*|[0-9.]+[eE]-[0-9]+|[0-9.]+ *%)$') :
            text.matches('^[+]?[0-9]+([.][0-9]+)?([eE][0-9]+)? *(%|M|(?i:[kgt]i?b?|mib?|mb|b))?$') &&
              !text.matches('^[+]?([0-9]+[.][0-9]+|[0.]+[^0-9.]*)$'))))
        .filter(each, size(each) > 1)
        .map(each, ['the value of ' + each[0] + ' is unclear, so the pod is refused. Write ', each[0], each[1]])
    # For a pod, the webhook says this.
    - name: ofGangs
      expression: >-
        variables.isPod ? [] :
        variables.annotationsOf.filter(each, 'gpuslice.io/gang-size' in each &&
          !each['gpuslice.io/gang-size'].trim().matches('^[+]?0*([1-9][0-9]{0,2}|10[01][0-9]|102[0-4]|1k)$'))
        .map(each, ['the value of gpuslice.io/gang-size is unclear, so the pod is refused. Write ',
          'gpuslice.io/gang-size', string(each['gpuslice.io/gang-size'])]) +
        variables.templates.map(each, each.?metadata.orValue({})).filter(each,
          each.?annotations[?'gpuslice.io/gang'].hasValue() && !each.?labels[?'scheduling.x-k8s.io/pod-group'].hasValue() &&
          !each.annotations.exists(key, key in ['gpuslice.io/gang-size', 'kueue.x-k8s.io/pod-group-total-count']))
        .map(each, ['the gang has no size, so the pod is refused. Add gpuslice.io/gang-size', ''])
    - name: unread
      expression: >-
        variables.gpuAnnotations.filter(key, !(key in variables.amounts) && !key.matches(variables.read) &&
          (key.lowerAscii().startsWith('gpuslice.io/') || key.matches(variables.likeAKey)) &&
          !key.matches(variables.likeATeamKey))
        .map(key, ['gpuslice does not read the annotation ' + key + '. Write ', key,
          string(variables.annotationsOf.filter(each, key in each)[0][key])])
    - name: inResources
      expression: >-
        variables.resources.filter(key, key.contains('/') && !(key in variables.managed) && key.matches(variables.likeAResource))
        .map(key, ['gpuslice does not read the resource ' + key + '. Write the pod annotation ', key,
          string(variables.resourcesOf.filter(each, key in each.limits)[0].containers.filter(limits, key in limits)[0][key])]) +
        ['nvidia.com/gpu.shared'].filter(key, key in variables.resources && !(key in variables.aliases))
        .map(key, ['gpuslice does not manage ' + key + ", so only NVIDIA's device plugin can serve the pod. List the resource " +
          'in the value timeSlicing, or replace it with the pod annotation gpuslice.io/gpumem', ''])
    # For a pod, the webhook says this.
    - name: beside
      expression: >-
        variables.isPod ? [] : variables.resourcesOf.filter(each,
          each.annotations.exists(key, key in variables.gpuAnnotations && key.matches(variables.read)) ||
          each.limits.exists(key, key.matches('^(gpuslice[.]io/(share|gpus)|(gpuslice[.]io|nvidia[.]com|amd[.]com)/gpu(mem(-percentage)?|cores))$')))
        .map(each, each.limits.join(' ')).join(' ').split(' ')
        .filter(key, key.contains('/') && !(key in variables.managed) && !key.matches(variables.likeAResource) &&
          key != 'nvidia.com/gpu.shared' &&
          key.matches('(?i)gpu|vcuda|nvidia[.]com/mig-|amd[.]com/[cdqst]px|ascend|/v?mlu|/dcu'))
        .map(key, ['gpuslice does not manage ' + key + ', so the pod waits for a node that offers both it and a share. Keep one of them', ''])
    - name: notCharged
      expression: >-
        request.kind.kind == 'Deployment' ||
        !variables.outer.exists(each, each.?labels[?'kueue.x-k8s.io/queue-name'].hasValue()) ? [] :
        variables.resourcesOf.filter(each, each.annotations.exists(key, key in variables.amounts) &&
          !each.limits.exists(key, key.endsWith('/gpumem') || (key != '' && key in variables.aliases)))
        .map(each, ['Kueue does not charge a ' + request.kind.kind + ' for annotations, so its pods are refused. ' +
          'Write the resource limit ', 'gpuslice.io/gpumem',
          each.annotations.filter(key, key in variables.amounts && key.matches('mem(ory)?([.]|$)'))
            .map(key, string(each.annotations[key])).filter(text, text.trim().matches('^[0-9.]+([MG]i?)?$'))[?0].orValue('')])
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
        .map(key, ['gpuslice does not enforce ' + key + '. Write limits.', key, ''])
    - name: onQuota
      expression: >-
        request.kind.kind != 'ResourceQuota' ? [] : object.metadata.?annotations.orValue({}).map(key, string(key)).filter(key,
          !key.matches('^gpuslice[.]io/(weight|parent|guaranteed-gpu(mem|cores)([.].+)?)$') &&
          (key.lowerAscii().startsWith('gpuslice.io/') || key.matches(variables.likeATeamKey)))
        .map(key, ['gpuslice does not read the annotation ' + key + ' on a ResourceQuota. Write gpuslice.io/' +
          (key.matches(variables.weight) ? 'weight' : key.matches(variables.parent) ? 'parent' :
            'guaranteed-' + (key.matches('(?i)core') ? 'gpucores' : 'gpumem') +
              (key.matches('[0-9][^/]*$') ? '.' + key.lowerAscii().find('[a-z]*[0-9][^/]*$') : '')), ''])
    - name: inLimitRange
      expression: >-
        request.kind.kind != 'LimitRange' ? [] : variables.spec.?limits.orValue([])
        .map(item, item.filter(field, field != 'type').map(field, item[field].map(key, key).join(' ')).join(' '))
        .join(' ').split(' ')
        .filter(key, !(key in variables.managed) && (key.matches(variables.likeAResource) || key.matches(variables.likeAKey)))
        .map(key, ['gpuslice does not enforce ' + key + '. Write ', key, ''])

    - name: found
      expression: >-
        variables.onTheWrongObject + variables.ofTeams + variables.inLabels + variables.inKaiQueues +
        variables.unclear + variables.ofGangs + variables.ofKai + variables.unread + variables.inResources + variables.beside +
        variables.notCharged + variables.notAdmitted + variables.inQuota + variables.onQuota +
        variables.inLimitRange
    # The rest is gpuslice/explain/respelling.py. The first rule whose pattern is found in the key
    # gives our annotation, the values that it takes, and an example.
    - name: size
      expression: "'([0-9]+|[0-9]+([.][0-9]+)? ?(M|(?i:[gt]i?b?|mib?|mb))|(100|[0-9]{1,2}([.][0-9]+)?)%)'"
    - name: spellings
      expression: >-
        [['gang.*name', 'gang', '[a-zA-Z0-9._-]+', 'train'],
        ['gang', 'gang-size', '[0-9]{1,3}', '6'],
        ['num|count|gpus?([.-][a-z]*[0-9].*)?$', 'gpus', '[0-9]{1,2}', '2'],
        ['core', 'gpucores', '([0-9]{1,2}|100)%?', '30'],
        ['fraction|percent|ratio', 'gpumem', variables.size, '50%'],
        ['mem.*limit', 'gpumem-limit', variables.size, '8Gi'],
        ['mem|ram', 'gpumem', variables.size, '4Gi']]
    # Each finding with the key's .CONTAINER, the word to go by, and the value in our unit.
    - name: respelt
      expression: >-
        variables.found.map(each, each[1] == '' ? [each[0], '', '', '', '', ''] :
          [each[1].matches('^gpuslice[.]io/(gpumem|gpumem-limit|gpucores|gpus)[.].') && !each[0].contains('not enforce') ?
            each[1].substring(size(each[1].find('^gpuslice[.]io/[a-z-]+'))) : '']
          .map(suffix, [each[0], each[1], suffix,
            each[1] == 'koordinator.sh/gpu' ? 'percent' : each[1].substring(0, size(each[1]) - size(suffix)).lowerAscii().find('[^/]*$'),
            each[2].trim().replace(',', each[2].trim().matches('^0,|^[0-9]+,[0-9]{1,2}([^0-9]|$)') ? '.' : ''), each[2].trim()])[0])
        .map(each, {'start': each[0], 'key': each[1], 'suffix': each[2], 'word': each[3], 'text': each[5],
          'option': each[3].find('(' + variables.options + ')$'),
          'amount':
            each[4].matches('^0?[.][0-9]{1,12}$') ? string(double(int(double(each[4]) * 1e6 + 0.5)) / 1e4) + '%' :
            each[4].matches('^1([.]0+)?$') && each[3].endsWith('fraction') ? '100%' :
            each[4].matches('^[0-9]+[km]$') ? each[4].replace('k', '000').replace('m', '') :
            !each[4].matches('^[0-9]{1,9}$') ? each[4] :
            each[3].matches('fraction$|percent|ratio') ? each[4] + '%' :
            each[1] == 'aliyun.com/gpu-mem' && size(each[4]) < 3 ? each[4] + 'Gi' :
            each[1] == 'tencent.com/vcuda-memory' ? string(int(each[4]) * 256) : each[4]})
    - name: messages
      expression: >-
        variables.respelt.map(each, each.start + (each.key == '' ? '' : 'gpuslice.io/' + (
          each.option != '' && each.option != 'gang-size' ?
            each.option + (each.text.matches('^[a-zA-Z0-9 ,./_-]{1,60}$') ? ': "' + each.text + '"' : '') :
          variables.spellings.filter(rule, each.word.matches(rule[0])).map(rule,
            each.start.contains('not enforce') ? rule[1].replace('-limit', '') +
              (request.kind.kind == 'ResourceQuota' && each.word.matches('[0-9]') ? '.' + each.word.find('[a-z]*[0-9].*$') : '') :
            rule[1] + each.suffix + (size(each.amount) <= 60 &&
              !each.amount.matches('^[0.]+([^0-9.]|$)') && each.amount.matches('^(' + rule[2] + ')$') ?
              ': "' + each.amount + '"' : ', with a value such as "' + rule[3] + '"'))[?0]
          .orValue('gpumem' + (each.start.contains('not enforce') ? '' : ', /gpucores, /gpus or /' + variables.options.replace('|', ', /'))))))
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
