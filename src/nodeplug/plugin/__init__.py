"""The plugin's side: what runs a `Driver`. `server` owns every task.

It meets a kubelet only on the wire, and runs no author's code on the serving loop.
"""
