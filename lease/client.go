package lease

import "github.com/belay-k8s/belay/internal/leases"

// Client reaches the Leases of one namespace, with Get, List, Watch, Create, Update and
// Delete. client-go's clientset.CoordinationV1().Leases(namespace) is one.
type Client = leases.Client
