import fcntl
import os
import signal
import sys

import gpu_state


def start():
    if gpu_state.SITE.get("no_daemon"):
        sys.exit("Failed to start the MPS control daemon")
    started, ready = os.pipe()
    if os.fork():
        os.read(started, 1)
        return
    os.setsid()
    if server := os.fork():
        record = {"gpu": os.environ["CUDA_VISIBLE_DEVICES"], "folder": os.environ["CUDA_MPS_PIPE_DIRECTORY"]}
        gpu_state.write(f"daemon-{os.getpid()}", record | {"pids": [os.getpid(), server]})
        os.write(ready, b".")
    signal.pause()


def answer(command, *arguments):
    if not (daemon := gpu_state.daemon()):
        sys.exit("Cannot find MPS control daemon process")
    alone = os.open(os.path.join(daemon["folder"], "control_lock"), os.O_CREAT)
    try:
        fcntl.flock(alone, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit("Cannot send command to MPS control daemon process")
    if command == "quit":
        for pid in daemon["pids"]:
            os.kill(pid, signal.SIGTERM)
    elif command == "terminate_client":
        (gpu_state.STATE / f"terminated-{arguments[1]}").touch()
    else:
        clients = [user["pid"] for user in gpu_state.users(mps=daemon["folder"])]
        answers = {"get_server_list": daemon["pids"][1:], "get_client_list": clients, "get_server_status": ["ACTIVE"]}
        print(*answers[command], sep="\n")


start() if sys.argv[1:] == ["-d"] else answer(*input().split())
