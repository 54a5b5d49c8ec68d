# shellcheck shell=bash
# The plain Kubernetes manifest, which is rendered from the Helm chart.

# The memory is the user's to choose. Kubernetes refuses the manifest until that is filled in.
render_manifest() {
  {
    echo "# Rendered from deploy/helm/rdmad, with its defaults, by ./dev format."
    echo "# Set the image, and the two memory sizes in capitals. docs/kubernetes.md says how."
    .cache/helm/bin/helm template rdmad deploy/helm/rdmad --namespace rdmad --set memory=1000Gi |
      sed 's/memory: 1000Gi$/memory: MEMORY_LIMIT/; s/--host-memory=900GiB$/--host-memory=MEMORY_BUDGET/'
  } >deploy/kubernetes/rdmad.yaml
}
