# A Job whose pod is made again whenever its node is lost. Put your image, with Milepost installed, below:
#   kubectl create secret generic milepost-store --from-env-file="$HOME/milepost.env"
#   kubectl apply -f examples/launchers/kubernetes.yaml
# That file has the store's credentials, and MILEPOST_NOTIFY for alerts. Keep it out of the clone and the image.
# It has been checked against the schema of Kubernetes 1.34, and has not run on a cluster.
apiVersion: batch/v1
kind: Job
metadata:
  name: milepost
spec:
  backoffLimit: 6  # This counts exit code 1, a failure that may pass.
  podReplacementPolicy: Failed  # The old pod makes its last upload before a new one asks for the run.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      - action: Ignore  # The run has committed, or this node is broken.
        onExitCodes: {operator: In, values: [75]}
      - action: FailJob  # Another try will not cure bad input, or a failure such as a divergence.
        onExitCodes: {operator: In, values: [2, 3]}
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
