# What a trainer and an inference server need: the socket's folder, its group, and the Python package
# in their image. Neither needs a NIC, a capability or a host namespace for rdmad.
apiVersion: v1
kind: Pod
metadata:
  name: trainer
spec:
  restartPolicy: Never
  securityContext:
    supplementalGroups: [7450]
  containers:
    - name: trainer
      image: your-trainer
      command: [torchrun, --nproc-per-node=8, train.py]
      env:
        - {name: RDMAD_SOCKET, value: /run/rdmad/rdmad.sock}
        - {name: RDMAD_NAMESPACE, value: my-job}
      resources:
        limits: {nvidia.com/gpu: 8}
      volumeMounts:
        - {name: rdmad, mountPath: /run/rdmad, readOnly: true}
  volumes:
    - name: rdmad
      hostPath: {path: /run/rdmad, type: Directory}
---
apiVersion: v1
kind: Pod
metadata:
  name: inference
spec:
  securityContext:
    supplementalGroups: [7450]
  containers:
    - name: vllm
      image: your-vllm
      command: [vllm, serve, Qwen/Qwen3-8B]
      args:
        - --load-format=rdmad
        - '--model-loader-extra-config={"model": "policy"}'
        - '--weight-transfer-config={"backend": "rdmad"}'
      env:
        - {name: RDMAD_SOCKET, value: /run/rdmad/rdmad.sock}
        - {name: RDMAD_NAMESPACE, value: my-job}
        - {name: VLLM_SERVER_DEV_MODE, value: "1"}
      resources:
        limits: {nvidia.com/gpu: 1}
      volumeMounts:
        - {name: rdmad, mountPath: /run/rdmad, readOnly: true}
  volumes:
    - name: rdmad
      hostPath: {path: /run/rdmad, type: Directory}
