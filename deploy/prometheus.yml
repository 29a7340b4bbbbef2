# A whole configuration, or the parts to add to your own. See docs/monitoring.md.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
  external_labels:
    hutch_docs: file:///opt/hutch/docs # where alerts' links to runbooks lead

rule_files: [alerts.yml]

scrape_configs:
  - job_name: hutch
    authorization:
      credentials_file: hutch-token # hutch token create prometheus --role read-only --ttl never
    static_configs:
      - targets: ["127.0.0.1:8122"]
