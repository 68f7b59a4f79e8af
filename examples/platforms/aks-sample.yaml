# The platform of Microsoft's "Train an LLM with Ray on AKS": one node of eight A100s, and two teams of four.
version: 1
name: aks-sample
cluster: {kind: aks, location: eastus2}
pools:
  - {name: a100, size: Standard_ND96amsr_A100_v4, min: 0, max: 1}
teams:
  team-a: {gpus: 4}
  team-b: {gpus: 4}
datasets:
  data: viggo
