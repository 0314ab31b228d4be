# One model on two nodes with 8 GPUs each. It needs the LeaderWorkerSet controller, which sets the LWS_* variables.
# Set the image, the model and the sizes, alike in both templates. The secret is that of kubernetes.yaml, and optional.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: tokenmill-nodes
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    # The head waits for a node that was lost, and its open requests then go on. Restarting the group would end them.
    restartPolicy: None
    leaderTemplate:
      metadata:
        labels:
          app.kubernetes.io/name: tokenmill-nodes
          app.kubernetes.io/component: head
        annotations:
          prometheus.io/scrape: "true"
          prometheus.io/port: "8000"
          prometheus.io/path: /metrics
      spec:
        # Above the preStop sleep (5 s) plus the server's --shutdown-timeout (30 s of draining).
        terminationGracePeriodSeconds: 45
        automountServiceAccountToken: false
        enableServiceLinks: false
        securityContext: &pod-security
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          seccompProfile:
            type: RuntimeDefault
        tolerations: &tolerations
          - key: nvidia.com/gpu
            operator: Exists
            effect: NoSchedule
        containers:
          - name: tokenmill
            image: registry.example.com/tokenmill:0.1.0
            args:
              - --model=deepseek-ai/DeepSeek-R1
              - --tensor-parallel-size=8
              - --pipeline-parallel-size=2
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --port=8000
            ports:
              - name: http
                containerPort: 8000
            env: &env
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: tokenmill, key: HF_TOKEN, optional: true}
              - name: VLLM_API_KEY
                valueFrom:
                  secretKeyRef: {name: tokenmill, key: VLLM_API_KEY, optional: true}
              - name: TOKENMILL_NODE_TIMEOUT_SECONDS  # the other pod may still be pulling the image
                value: "900"
            resources: &resources
              requests:
                cpu: "12"
                memory: 64Gi
              limits:
                nvidia.com/gpu: 8
            startupProbe:  # an hour to download and load the model
              httpGet: {path: /health, port: http}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 720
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
            lifecycle: &lifecycle
              preStop:  # lets the Service stop routing here before SIGTERM arrives
                exec:
                  command: ["sleep", "5"]
            securityContext: &container-security
              allowPrivilegeEscalation: false
              capabilities:
                drop: ["ALL"]
            volumeMounts: &mounts
              - name: models
                mountPath: /home/tokenmill/.cache/huggingface
              - name: shm
                mountPath: /dev/shm
        volumes: &volumes
          - name: shm  # NCCL needs more than a container's 64 MiB
            emptyDir: {medium: Memory, sizeLimit: 8Gi}
          - name: models
            emptyDir: {}  # a persistentVolumeClaim keeps the downloads from one pod to the next
    workerTemplate:
      metadata:
        labels:
          app.kubernetes.io/name: tokenmill-nodes
          app.kubernetes.io/component: headless
      spec:
        terminationGracePeriodSeconds: 45
        automountServiceAccountToken: false
        enableServiceLinks: false
        securityContext: *pod-security
        tolerations: *tolerations
        containers:
          - name: tokenmill  # it has no HTTP to probe, and exits by itself if it finds no head
            image: registry.example.com/tokenmill:0.1.0
            args:
              - --model=deepseek-ai/DeepSeek-R1
              - --tensor-parallel-size=8
              - --pipeline-parallel-size=2
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --headless
            env: *env
            resources: *resources
            lifecycle: *lifecycle
            securityContext: *container-security
            volumeMounts: *mounts
        volumes: *volumes
---
apiVersion: v1
kind: Service
metadata:
  name: tokenmill-head  # the controller takes the set's own name, for the pods' addresses
  labels:
    app.kubernetes.io/name: tokenmill-nodes
spec:
  selector:
    app.kubernetes.io/name: tokenmill-nodes
    app.kubernetes.io/component: head
  ports:
    - name: http
      port: 8000
      targetPort: http
