apiVersion: apps/v1
kind: Deployment
metadata:
  name: refrain
  labels: {app.kubernetes.io/name: refrain}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: refrain}
  template:
    metadata:
      labels: {app.kubernetes.io/name: refrain}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8485"
    spec:
      # The sum of the preStop pause, the drain timeout, and the time to close the store.
      terminationGracePeriodSeconds: 630
      automountServiceAccountToken: false
      # Service links would add variables for each Service named refrain*, which share the prefix of the settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: refrain}
      containers:
        - name: refrain
          image: refrain
          env:
            - {name: REFRAIN_LOG_FORMAT, value: json}
            # A model may reason for ten minutes before its response ends.
            - {name: REFRAIN_DRAIN_TIMEOUT, value: 600s}
            # The sum of the next two sizes must be well below the container's memory limit.
            - {name: REFRAIN_CACHE_SIZE, value: 512MB}
            - {name: REFRAIN_MAX_IN_FLIGHT, value: 512MB}
            - name: REFRAIN_STORE
              valueFrom:
                secretKeyRef: {name: refrain, key: store}
            # Replicas need a common token, and the read-only file system has no room for a generated one.
            - name: REFRAIN_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: refrain, key: admin-token}
          ports:
            - {name: proxy, containerPort: 8484}
            - {name: admin, containerPort: 8485}
          # The listeners respond only after the store is open, which may include a schema migration.
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          # The readiness probe ignores the store, because refrain forwards requests without it.
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # New connections keep arriving until every node has removed this pod from its endpoints.
            preStop:
              sleep: {seconds: 10}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
