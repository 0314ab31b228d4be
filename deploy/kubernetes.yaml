# Push the image that the Dockerfile builds, name it below, then: kubectl apply -f deploy/kubernetes.yaml
# Both secrets are optional:
#   kubectl create secret generic tokenmill --from-literal=HF_TOKEN=... --from-literal=VLLM_API_KEY=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenmill
  labels:
    app.kubernetes.io/name: tokenmill
spec:
  replicas: 1
  progressDeadlineSeconds: 1800  # the image's pull, and the startup probe's 20 minutes
  strategy:
    # The old pod leaves first, since a new one may find no free GPU. With a spare, swap these for no downtime.
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: tokenmill
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tokenmill
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
    spec:
      # Above the preStop sleep (5 s) plus the server's --shutdown-timeout (30 s of draining).
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: tokenmill
          image: registry.example.com/tokenmill:0.1.0
          args: ["--model", "Qwen/Qwen3-0.6B", "--port", "8000"]
          ports:
            - name: http
              containerPort: 8000
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: tokenmill, key: HF_TOKEN, optional: true}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: tokenmill, key: VLLM_API_KEY, optional: true}
          resources:
            requests:
              cpu: "2"  # one core for the engine's loop, one for HTTP
              memory: 8Gi
            limits:
              nvidia.com/gpu: 1
          startupProbe:  # 20 minutes to download and load the model
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 240
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:  # lets the Service stop routing here before SIGTERM arrives
              exec:
                command: ["sleep", "5"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: ["ALL"]
          volumeMounts:
            - name: models
              mountPath: /home/tokenmill/.cache/huggingface
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: shm  # with several GPUs, NCCL needs more than a container's 64 MiB
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: models
          emptyDir: {}  # a persistentVolumeClaim keeps the downloads from one pod to the next
---
apiVersion: v1
kind: Service
metadata:
  name: tokenmill
  labels:
    app.kubernetes.io/name: tokenmill
spec:
  selector:
    app.kubernetes.io/name: tokenmill
  ports:
    - name: http
      port: 8000
      targetPort: http
