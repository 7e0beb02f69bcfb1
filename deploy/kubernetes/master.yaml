# A new pod finds the run's folder on the claim, and resumes it under the same token.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ef21-runs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: ef21-master
spec:
  # LoadBalancer lets workers outside the cluster join.
  type: ClusterIP
  selector: {app.kubernetes.io/name: ef21, app.kubernetes.io/component: master}
  ports:
    - {name: ef21, port: 7021, appProtocol: tcp}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ef21-master
spec:
  replicas: 1
  # Two masters must never share a folder.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: ef21, app.kubernetes.io/component: master}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ef21, app.kubernetes.io/component: master}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: master
          image: ef21
          args: [server, /etc/ef21/job.toml, --out, /runs/run, --advertise, ef21-master, --keep-serving]
          env:
            - {name: EF21_SERVER, value: "localhost:7021"}
            - {name: EF21_TOKEN, value: /runs/run/join.token}
          ports:
            - containerPort: 7021
          # The kubelet's own gRPC probe cannot speak TLS.
          readinessProbe:
            exec: {command: [ef21, health]}
            periodSeconds: 10
            timeoutSeconds: 15
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: job, mountPath: /etc/ef21, readOnly: true}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: ef21-runs}
        - name: job
          configMap: {name: ef21-job}
