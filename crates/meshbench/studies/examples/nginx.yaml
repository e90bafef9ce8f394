# nginx as a reverse proxy, against calling the application directly.
version: 1
name: nginx
place: loopback
variants:
  - {id: none, label: No proxy, plane: none}
  - id: nginx
    plane: command
    command: nginx -e stderr -p . -c {config}
    config: |
      daemon off;
      worker_processes 2;
      pid nginx.pid;
      events { worker_connections 4096; }
      http {
        access_log off;
        keepalive_requests 1000000;
        client_body_buffer_size 64k;
        client_body_temp_path temp;
        fastcgi_temp_path temp;
        proxy_temp_path temp;
        scgi_temp_path temp;
        uwsgi_temp_path temp;
        upstream application {
          server {backend};
          keepalive 128;
          keepalive_requests 1000000;
        }
        server {
          listen {listen};
          location / {
            proxy_pass http://application;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
          }
        }
      }
loads:
  - {id: steady, rate: 1000, connections: 16}
measures:
  - id: latency
    loads: [steady]
    figures: [p50, p99, proxyCpuPerRequest, residentMemory]
    baseline: {variant: none, figures: [p50, p99]}
