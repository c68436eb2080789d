global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  # The RefrainDown alert selects this job name.
  - job_name: refrain
    static_configs:
      - targets: ["refrain:8485"]
