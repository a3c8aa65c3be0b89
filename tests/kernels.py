"""Running cells in a real Jupyter kernel."""

import collections


def texts_of(outputs):
    parts = (o.get("text") or o.get("data", {}).get("text/plain", "") + "\n" for o in outputs)
    return "".join(parts)


class Kernel:
    def __init__(self, manager):
        self.manager = manager
        self.late_output = collections.defaultdict(str)  # of earlier cells, by their request_id
        manager.start_kernel()
        self.client = manager.blocking_client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def start_cluster(self):
        self.client.wait_for_ready(60)
        self.run("import dpm\n%load_ext dpm\ncluster = dpm.Cluster(2)")
        self.pids = eval(self.run("cluster.run(lambda world: [m.pid for m in world.members])"))

    def run(self, code, interrupt_at=(), cell_id=None):
        """Return all that the cell shows. Interrupt as each of those phrases appears."""
        request = self.client.session.msg(
            "execute_request",
            {"code": code, "silent": False, "stop_on_error": False},
            metadata={"cellId": cell_id},
        )
        self.client.shell_channel.send(request)
        self.request_id = request["header"]["msg_id"]
        self.outputs, shown, awaited = [], "", list(interrupt_at)
        while True:
            message = self.client.get_iopub_msg(timeout=60)
            content = message["content"]
            if (parent := message["parent_header"].get("msg_id")) != self.request_id:
                self.late_output[parent] += content.get("text", "")
                continue
            if content.get("execution_state") == "idle":
                assert not awaited, shown
                return shown
            if "traceback" in content:
                shown += "\n".join(content["traceback"])
            elif "text" in content or "data" in content:
                self.outputs.append(content)
                shown += texts_of([content])
            if awaited and awaited[0] in shown:
                awaited.pop(0)
                self.manager.interrupt_kernel()
