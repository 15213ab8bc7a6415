"""Where the POSTs go, and where they are counted."""

import sys

import work
from lab import HERE, Lab, Scope, free_port, wait_for_port, wait_until

NGINX = """
load_module /usr/lib/nginx/modules/ngx_http_echo_module.so;
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
  client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t;
  uwsgi_temp_path t; scgi_temp_path t;
  log_format arrival '$msec';
  keepalive_requests 1000000;
  server {{
    listen 127.0.0.1:{port} ssl;
    ssl_protocols TLSv1.2 TLSv1.3; ssl_certificate {pem}; ssl_certificate_key {pem};
    access_log off;
    location = {sns_path} {{ alias {sns_pem}; }}
    location = /mail/events {{
      if ($http_carlos_signature = "") {{ return 400; }}
      access_log arrivals.log arrival buffer=64k flush=50ms;
      {answer}
    }}
  }}
}}
"""


class Nginx(Scope):
    """Answers 200 at once, or after `delay` seconds. With `ids`, no two answers are alike."""

    def __init__(self, lab: Lab, delay: float = 0, ids: bool = False) -> None:
        super().__init__()
        self.port, self._log = free_port(), self.folder / "arrivals.log"
        answer = "add_header X-Request-Id $request_id; " if ids else ""
        answer += f"echo_sleep {delay}; echo ok;" if delay else "return 200 ok;"
        sns = {"sns_path": work.CERTIFICATE_PATH, "sns_pem": lab.sns_certificate}
        config = NGINX.format(port=self.port, pem=lab.certificate, answer=answer, **sns)
        (self.folder / "nginx.conf").write_text(config)
        self.spawn("nginx", "-e", "stderr", "-p", self.folder, "-c", "nginx.conf")
        wait_for_port(self.port)

    def count(self) -> int:
        return self._log.stat().st_size // len("1800000000.000\n")

    def times(self) -> list[float]:
        return list(map(float, self._log.read_text().split()))

    def rate(self, count: int) -> float:
        """POSTs a second, from the first arrival to the last: no stack's start-up is counted."""
        wait_until(lambda: self.count() >= count, f"{count} POSTs", 300)
        times = self.times()
        return (count - 1) / (times[count - 1] - times[0])


class TimingEdge(Scope):
    """Notes when each event arrives, to the microsecond. Apps named bad<n> misbehave."""

    def __init__(self, lab: Lab) -> None:
        super().__init__()
        self.port = free_port()
        script = HERE / "timing_edge.py"
        self.spawn(sys.executable, script, self.port, lab.certificate, lab.sns_certificate)
        wait_for_port(self.port)

    def arrivals(self) -> dict[str, float]:
        """The first arrival of each message id, on the monotonic clock."""
        lines = (self.folder / "arrivals.log").read_text().split("\n")[:-1]
        return {name: float(at) for name, at in map(str.split, reversed(lines))}
