# A Job whose pod is made again whenever its node is lost. Put your image, with Milepost installed, below:
#   kubectl create secret generic milepost-store --from-env-file=credentials.env
#   kubectl apply -f examples/launchers/kubernetes.yaml
# It has been checked against the schema of Kubernetes 1.34, and has not run on a cluster.
apiVersion: batch/v1
kind: Job
metadata:
  name: milepost
spec:
  backoffLimit: 6
  podReplacementPolicy: Failed  # The old pod makes its last upload before a new one asks for the run.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      - action: Ignore  # The run has committed, or this node is broken.
        onExitCodes: {operator: In, values: [75]}
      - action: FailJob  # Another try will not cure bad input.
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      containers:
        - name: train
          image: registry.example.com/milepost:latest
          # A node that drains on its cloud's notice sends SIGTERM. Elsewhere, set hardware.preemption_notice.
          command: [milepost, train, "s3://my-bucket/runs/first"]
          envFrom:
            - secretRef: {name: milepost-store}
          resources:
            limits: {nvidia.com/gpu: 1, memory: 64Gi}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory  # NCCL needs this between several GPUs.
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
