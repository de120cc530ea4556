apiVersion: v1
kind: ServiceAccount
metadata:
  name: frostline-maintain
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: frostline-maintain
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: frostline-maintain
  template:
    metadata:
      labels:
        app.kubernetes.io/name: frostline-maintain
    spec:
      serviceAccountName: frostline-maintain
      securityContext:
        runAsUser: 1000
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: frostline
          image: frostline
          args: [maintain, --config, /etc/frostline/maintain.toml, --store, $(STORE)]
          envFrom:
            - configMapRef: { name: frostline-store }
            - secretRef: { name: frostline-maintain, optional: true }
          ports:
            - { name: frostline-admin, containerPort: 9644 }
          livenessProbe:
            httpGet: { path: /healthz, port: frostline-admin }
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: { cpu: 100m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/frostline }
            - { name: config, mountPath: /etc/frostline, readOnly: true }
      volumes:
        - name: data
          emptyDir: {}
        - name: config
          configMap: { name: frostline-maintain }
