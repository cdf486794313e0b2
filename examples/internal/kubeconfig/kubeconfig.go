// Package kubeconfig finds a cluster, and never a different one than was named.
package kubeconfig

import (
	"errors"
	"fmt"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// Load reads a file or, with no path, looks where kubectl does. The result has
// no rate limit: the API server's own fairness does the limiting.
func Load(path, context string) (*rest.Config, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = path
	overrides := &clientcmd.ConfigOverrides{CurrentContext: context}
	source := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides)
	if path != "" {
		// In a pod, that loader takes an empty file to mean the pod's own cluster.
		file, err := rules.Load()
		if err != nil {
			return nil, fmt.Errorf("read the kubeconfig: %w", err)
		}
		source = clientcmd.NewNonInteractiveClientConfig(*file, context, overrides, rules)
	}
	config, err := source.ClientConfig()
	switch {
	case clientcmd.IsEmptyConfig(err) && path == "":
		return nil, errors.New("no cluster is configured: give --kubeconfig")
	case clientcmd.IsEmptyConfig(err):
		return nil, fmt.Errorf("the kubeconfig %s names no cluster", path)
	case err != nil:
		return nil, fmt.Errorf("read the kubeconfig: %w", err)
	}
	config.QPS = -1
	return config, nil
}
