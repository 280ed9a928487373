# Not run on a cluster: a starting point. docs/deployment.md has the code that reads these settings.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: game
spec:
  replicas: 3
  strategy:
    # A new pod is ready before an old one stops, so that rooms always have somewhere to move.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: game}
  template:
    metadata:
      labels: {app: game}
    spec:
      terminationGracePeriodSeconds: 30 # Above options.shutdown_timeout, which is 25.
      enableServiceLinks: false # Or the Service below would set GAME_PORT and the like.
      containers:
        - name: game
          image: game:1 # Your image. Start python directly, so that it gets SIGTERM.
          ports:
            - {name: http, containerPort: 8080}
            - {name: mesh, containerPort: 7300}
          env:
            - name: GAME_ADVERTISE
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: GAME_SECRET
              valueFrom:
                secretKeyRef: {name: game, key: mesh-secret}
            - name: GAME_STORE
              valueFrom:
                secretKeyRef: {name: game, key: redis-url}
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            failureThreshold: 1
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            failureThreshold: 3
---
# Clients come through the Service. Nodes dial each other's pod addresses, so it has no mesh port.
apiVersion: v1
kind: Service
metadata:
  name: game
spec:
  selector: {app: game}
  ports:
    - {name: http, port: 80, targetPort: http}
