# Adds the sidecar to the brokers' StatefulSet.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kafka
spec:
  template:
    metadata:
      annotations:
        kubectl.kubernetes.io/default-container: kafka
    spec:
      containers:
        - name: frostline
          image: frostline
          args: [offload, --config, /etc/frostline/offload.toml, --store, $(STORE)]
          envFrom:
            - configMapRef: { name: frostline-store }
            - secretRef: { name: frostline-offload, optional: true }
          ports:
            - { name: frostline-admin, containerPort: 9644 }
          # No readiness probe: trouble with the store must not take the broker out of service.
          livenessProbe:
            httpGet: { path: /healthz, port: frostline-admin }
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: { cpu: 100m, memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext:
            # The broker's user, because only a file's owner can be sure to hard-link it.
            runAsUser: 1000
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            # Whole and writable. A subPath is a mount of its own, which a hard link cannot cross.
            - { name: data, mountPath: /var/lib/kafka/data }
            - { name: frostline-config, mountPath: /etc/frostline, readOnly: true }
      volumes:
        - name: frostline-config
          configMap: { name: frostline-offload }
