global:
  scrape_interval: 15s

scrape_configs:
  - job_name: teletensor
    # An admin's token. Any other sees only its own tenant's figures.
    authorization:
      credentials_file: /run/secrets/prometheus_token
    static_configs:
      - targets: ["server:8000"]
