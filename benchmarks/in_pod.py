"""Becomes a command that finds a service account where a pod would: in_pod.py ACCOUNT COMMAND..."""

import os
import socket
import sys
from pathlib import Path

from nodeplug._lib.host import layout
from nodeplug.check import isolation

account, *command = sys.argv[1:]
isolation.enter({layout.SERVICE_ACCOUNT: Path(account)}, {}, socket.gethostname())
os.execvp(command[0], command)
