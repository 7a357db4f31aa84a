# The webhook gives it to every spare pod.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: gpuslice-spare}
value: -1000000000
preemptionPolicy: Never
description: For the pods that run on GPU memory which nobody uses, and give way to any other pod.
