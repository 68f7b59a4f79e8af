controllerManager:
  manager:
    image:
      repository: registry.example.com/kueue/kueue
