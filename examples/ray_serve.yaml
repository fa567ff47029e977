# A Ray Serve config: `serve run examples/ray_serve.yaml`. docs/ray.md explains it.
# Keys do not belong here, since Ray shows this file: set TWOSTROKE_API_KEY where Ray starts, on every node.
proxy_location: EveryNode
http_options:
  host: 127.0.0.1 # 0.0.0.0 behind a load balancer that limits the size of bodies
  port: 8000
logging_config:
  enable_access_log: false
applications:
  - name: twostroke
    route_prefix: /
    import_path: twostroke.server.ray.builder:build
    args:
      bundles: [/models/SmolLM2-135M-Instruct] # at this path on every node
      replicas: 1-4
      load:
        threads: 4
        max_batch: 32
    deployments:
      - name: Gateway
        num_replicas: 1 # more, if one cannot keep up: they all send a conversation to the same replica
