apiVersion: apps/v1
kind: Deployment
metadata:
  name: judge
spec:
  strategy: {type: Recreate}  # a second pod might find no free GPUs
  selector:
    matchLabels: {app: judge}
  template:
    metadata:
      labels: {app: judge}
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai:latest
          args: [Qwen/Qwen3-32B, --tensor-parallel-size=2, --reasoning-parser=qwen3]
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          resources:
            limits: {nvidia.com/gpu: "2"}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: judge
spec:
  selector: {app: judge}
  ports:
    - {name: http, port: 8000}
