apiVersion: v1
kind: ServiceAccount
metadata:
  name: frostline-proxy
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: frostline-proxy
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: frostline-proxy
  template:
    metadata:
      labels:
        app.kubernetes.io/name: frostline-proxy
    spec:
      serviceAccountName: frostline-proxy
      securityContext:
        runAsUser: 1000
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: frostline
          image: frostline
          args: [serve, --config, /etc/frostline/serve.toml, --store, $(STORE)]
          envFrom:
            - configMapRef: { name: frostline-store }
            - secretRef: { name: frostline-serve, optional: true }
          ports:
            - { name: frostline-admin, containerPort: 9644 }
            - { name: bootstrap, containerPort: 19092 }
          readinessProbe:
            httpGet: { path: /readyz, port: frostline-admin }
          livenessProbe:
            httpGet: { path: /healthz, port: frostline-admin }
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: { cpu: 500m, memory: 1Gi }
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
          emptyDir: { sizeLimit: 3Gi } # above serve.cache_size
        - name: config
          configMap: { name: frostline-serve }
---
apiVersion: v1
kind: Service
metadata:
  name: frostline-proxy
spec:
  selector:
    app.kubernetes.io/name: frostline-proxy
  # Broker N is on 19093 plus N. Add a port here, and an id in serve.toml, for each new broker.
  ports:
    - { name: bootstrap, port: 19092 }
    - { name: broker-0, port: 19093 }
    - { name: broker-1, port: 19094 }
    - { name: broker-2, port: 19095 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: frostline-proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: frostline-proxy
