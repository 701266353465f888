# Lets the controller correct the router by itself. These actions change the model's outputs: read docs/steer.md.
# Pods that were created without `steering` need one restart.
steering: true
settings:
  auto: [tau, bias]
