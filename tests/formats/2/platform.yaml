# Each platform key that release 0.2 added, but for those of own-store.yaml.
version: 1
name: shared
cluster:
  kind: aks
  location: eastus2
  api_ranges: [203.0.113.0/24]
  storage_subnets:
    - /subscriptions/33333333-3333-3333-3333-333333333333/resourceGroups/shared-nodes/providers/Microsoft.Network/virtualNetworks/aks/subnets/aks-subnet
  storage_ranges: [203.0.113.0/24]
  tier: standard
  maintenance: {day: Sunday, start: "02:00", hours: 4}
pools:
  - {name: a100spot, size: Standard_NC48ads_A100_v4, max: 4, spot: true, price: 1.90}
teams:
  search:
    gpus: 4
    members: [{name: ann@example.com, id: 11111111-1111-1111-1111-111111111111}]
    budget: 2000
    max_hours: 12
    max_priority: normal
    borrow: 2
    notify: SEARCH_WEBHOOK
  vision: {gpus: 4}
datasets: {}
