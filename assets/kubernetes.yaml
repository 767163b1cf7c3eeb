# An agent on every node labelled stoker=agent, and one Service over the gateways.
# Each host is first set up as in docs/deploy.md, with /etc/stoker and /var/lib/stoker owned by user 10001, and its
# Kubernetes name as its node id. Its key then stays on the host, and `stoker apply` can rewrite its fleet file.
# Every node is taken to have a gateway on port 8000.
apiVersion: v1
kind: Namespace
metadata:
  name: stoker
  labels:
    pod-security.kubernetes.io/enforce: privileged # for the host's network and folders
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: stoker-agent
  namespace: stoker
spec:
  selector:
    matchLabels: {app: stoker-agent}
  updateStrategy:
    type: OnDelete # drain the node and its gateway, then delete its pod
  template:
    metadata:
      labels: {app: stoker-agent}
    spec:
      nodeSelector: {stoker: agent}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      hostNetwork: true # workers listen on free ports, at the node's own address
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext: {runAsNonRoot: true, runAsUser: 10001}
      containers:
        - name: agent
          image: registry.example/stoker:latest
          args: [agent, --node, $(NODE_NAME)]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: gateway, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: gateway, scheme: HTTPS} # HTTP for an http:// gateway
            periodSeconds: 1
            failureThreshold: 2
          resources:
            limits: {nvidia.com/gpu: 8}
          securityContext: {allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: config, mountPath: /etc/stoker}
            - {name: state, mountPath: /var/lib/stoker}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: config
          hostPath: {path: /etc/stoker, type: Directory}
        - name: state
          hostPath: {path: /var/lib/stoker, type: Directory}
        - name: shared-memory # NCCL needs more than the default 64 MB
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: stoker
  namespace: stoker
spec:
  selector: {app: stoker-agent}
  ports:
    - {name: gateway, port: 8000, targetPort: gateway}
