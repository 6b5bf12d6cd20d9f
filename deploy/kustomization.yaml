# Set your image with: kustomize edit set image staticpod-installer=IMAGE
# For another namespace, use `installer-controller manifests`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- installer.yaml
replacements:
- source: {kind: Deployment, fieldPath: spec.template.spec.containers.0.image}
  targets:
  - select: {kind: Deployment}
    fieldPaths:
    - spec.template.spec.containers.0.env.[name=OPERATOR_IMAGE].value
