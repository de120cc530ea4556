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
          # A pod is unready while any of its containers is down, so this one never ends by itself.
          # It has no probe and no memory limit for the same reason. FrostlineDown reports a failure.
          command:
            - sh
            - -c
            - |
              trap 'kill "$child"; wait "$child"; exit 0' TERM INT
              while true; do
                frostline "$@" &
                child=$!
                wait "$child"
                sleep 5 &
                child=$!
                wait "$child"
              done
            - sh
          args: [offload, --config, /etc/frostline/offload.toml, --store, $(STORE)]
          envFrom:
            - configMapRef: { name: frostline-store, optional: true }
            - secretRef: { name: frostline-offload, optional: true }
          ports:
            - { name: frostline-admin, containerPort: 9644 }
          resources:
            requests: { cpu: 100m, memory: 256Mi }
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
          configMap: { name: frostline-offload, optional: true }
