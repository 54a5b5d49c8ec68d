# shellcheck shell=bash
# The plain Kubernetes manifest, which is rendered from the Helm chart.

render_manifest() {
  {
    echo "# Rendered from deploy/helm/rdmad, with its defaults, by ./dev format."
    "$(helm_program)" template rdmad deploy/helm/rdmad --namespace rdmad
  } >deploy/kubernetes/rdmad.yaml
}
