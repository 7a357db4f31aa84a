apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpunodes.gpuslice.io
spec:
  group: gpuslice.io
  scope: Cluster
  names: {kind: GPUNode, plural: gpunodes, singular: gpunode}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: GPUs, type: integer, jsonPath: .status.gpus}
        - {name: Healthy, type: integer, jsonPath: .status.healthy}
        - {name: Model, type: string, jsonPath: .status.models}
        - {name: Total-MiB, type: integer, jsonPath: .status.memoryMiB}
        - {name: Mode, type: string, jsonPath: .spec.mode}
        - {name: Outside-MiB, type: integer, jsonPath: .status.outsideMiB}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Problem, type: string, jsonPath: .spec.problem}
      schema:
        openAPIV3Schema:
          description: The GPUs of the Node of the same name. Its agent writes it.
          type: object
          properties:
            spec:
              description: A node's GPUs, as its agent has last read them.
              type: object
              properties:
                mode:
                  description: "shares: the extender allocates the GPUs. dra: ResourceClaims do."
                  type: string
                problem:
                  description: Why the node has no GPUs, or cannot offer those that it has.
                  type: string
                findings:
                  description: What an operator should put right. gpuslice doctor says how.
                  type: array
                  items:
                    type: object
                    required: [check, text]
                    properties:
                      check: {type: string}
                      text: {type: string}
                drained:
                  description: The Node's annotation gpuslice.io/drain, once the agent has let go of the driver.
                  type: string
                shrunk:
                  description: The uid and the resize token of each pod whose limits have fallen.
                  type: array
                  items: {type: string}
                expectedMiB:
                  description: By GPU and pod uid, the most that a pod is expected to use. Spare pods run only on the GPUs that are listed.
                  type: object
                  additionalProperties: {type: object, additionalProperties: {type: integer}}
                idle:
                  description: The uids of the pods that are past their idle timeout, and may go for a pending pod.
                  type: array
                  items: {type: string}
                agent: {type: string, description: Where the agent tells its readings.}
                tickets: {type: boolean, description: Whether a pod can get its GPUs through a ticket claim here.}
                cpuMilli: {type: integer, description: The Node's allocatable CPU. 0 is unknown.}
                ramMiB: {type: integer, description: The Node's allocatable memory. 0 is unknown.}
                cards:
                  type: array
                  items: &gpu
                    type: object
                    required: [id, vendor, model, memoryMiB]
                    properties:
                      id: {type: string, description: Unique within this node.}
                      vendor: {type: string}
                      model: {type: string}
                      memoryMiB: {type: integer, description: What can be allocated.}
                      maxContainers: {type: integer}
                      healthy: {type: boolean}
                      problem: {type: string, description: Why the GPU is unhealthy.}
                      cordoned: {type: boolean, description: Closed to new pods by the Node's annotation gpuslice.io/cordon or hami.io/device-cordon.}
                      architecture: {type: string}
                      driverVersion: {type: string}
                      isolation: {type: string, description: "mig or partition, for a part of a GPU."}
                      computePercent: {type: integer, description: A MIG instance's part of its GPU's compute.}
                      parent: {type: string, description: The GPU of a MIG placement.}
                      numaNode: {type: integer, nullable: true}
                      pciAddress: {type: string}
                      pcieRoot: {type: string, description: The same for GPUs on one PCIe switch.}
                      fabric: {type: string, description: The same for GPUs joined by NVLink or XGMI.}
                      unified: {type: boolean, description: Whether its memory is the host's RAM.}
                      outsideMiB: {type: integer, description: Held by processes that have no share. It cannot be allocated.}
                      enforcement: {type: string, description: "What keeps containers to their limits: mig, driver, dmem, limiter, watchdog or none."}
                migPlacements:
                  description: The instances that dynamic MIG can create. Those of one parent overlap.
                  type: array
                  items: *gpu
            status:
              description: Totals of spec, for kubectl's columns.
              type: object
              properties:
                gpus: {type: integer}
                healthy: {type: integer}
                models: {type: string}
                memoryMiB: {type: integer}
                outsideMiB: {type: integer}
