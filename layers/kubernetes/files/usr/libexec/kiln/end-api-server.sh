#!/bin/sh
# An API server whose etcd has ended cannot take itself out of the Service `kubernetes`, and tries to for over a minute.
for log in /var/log/containers/kube-apiserver-*_kube-system_kube-apiserver-*.log; do
    task=/run/containerd/io.containerd.runtime.v2.task/k8s.io/$(basename "${log##*-}" .log)
    server=$(cat "$task/init.pid" 2>/dev/null) || continue
    kill "$server"
    timeout 15 tail --pid="$server" --sleep-interval=0.1 --follow /dev/null || kill -KILL "$server"
done
