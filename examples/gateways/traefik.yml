# In front of an app on port 8000:
#   sluicegate serve limits.toml
#   traefik --configFile=traefik.yml

global:
  checkNewVersion: false
  sendAnonymousUsage: false

entryPoints:
  web:
    address: 127.0.0.1:8080

providers:
  file:
    filename: traefik-routes.yml
