http:
  middlewares:
    sluicegate:
      forwardAuth:
        address: http://127.0.0.1:8429/api+address
        trustForwardHeader: false
        # These go to the app. Traefik shows the client only the headers of a refusal.
        authResponseHeaders:
          - RateLimit-Limit
          - RateLimit-Remaining
          - RateLimit-Reset
          - RateLimit-Policy

  routers:
    app:
      rule: PathPrefix(`/`)
      middlewares: [sluicegate]
      service: app

  services:
    app:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:8000
