package controlplane

func (p *Plane) etcdFlags() []string {
	client, peer := p.url("http", etcdPort), p.url("http", etcdPeerPort)
	return []string{
		"--data-dir=" + p.path("etcd"),
		"--listen-client-urls=" + client,
		"--advertise-client-urls=" + client,
		"--listen-peer-urls=" + peer,
		"--initial-advertise-peer-urls=" + peer,
		"--initial-cluster=default=" + peer,
		"--unsafe-no-fsync",
	}
}

func (p *Plane) servingFlags(port int) []string {
	return []string{
		"--bind-address=" + loopback,
		"--secure-port=" + p.ports[port],
		"--tls-cert-file=" + p.path("cert.pem"),
		"--tls-private-key-file=" + p.path("key.pem"),
		"--profiling=false",
	}
}

func (p *Plane) apiServerFlags() []string {
	return append(p.servingFlags(apiPort),
		"--etcd-servers="+p.url("http", etcdPort),
		"--advertise-address="+loopback,
		"--endpoint-reconciler-type=none",
		"--service-cluster-ip-range=10.0.0.0/16",
		"--authorization-mode=RBAC",
		"--token-auth-file="+p.path("tokens.csv"),
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file="+p.path("key.pem"),
		"--service-account-signing-key-file="+p.path("key.pem"),
		"--allow-privileged",
		"--enable-priority-and-fairness=false",
		"--max-requests-inflight=0",
		"--max-mutating-requests-inflight=0",
		// PodNodeSelector confines a namespace's pods to its cell's nodes.
		"--enable-admission-plugins=PodNodeSelector",
		"--disable-admission-plugins=ServiceAccount,TaintNodesByCondition,LimitRanger,ResourceQuota",
	)
}

func (p *Plane) controllerFlags(port int) []string {
	return append(p.servingFlags(port),
		"--kubeconfig="+p.Kubeconfig(),
		"--leader-elect=false",
		"--kube-api-qps=1000",
		"--kube-api-burst=2000",
	)
}

func (p *Plane) managerFlags() []string {
	return append(p.controllerFlags(managerPort),
		"--flex-volume-plugin-dir="+p.path("flexvolume"),
		// After a conflict the binder waits for its next resync, 15 s by default.
		"--pvclaimbinder-sync-period=1s",
		"--controllers=attachdetach,persistentvolume-binder,pvc-protection,pv-protection,"+
			"nodelifecycle,taint-eviction-controller,podgc,garbagecollector,namespace,"+
			"statefulset,daemonset,deployment,replicaset,job,disruption,endpointslice",
	)
}
