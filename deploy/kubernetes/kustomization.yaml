# See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
images:
  # Build the image from deploy/Dockerfile, push it to your registry, and set its name here.
  - name: refrain
    newName: registry.example.com/refrain
    newTag: 0.1.0
