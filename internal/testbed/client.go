package testbed

import (
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/go-logr/logr/funcr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/testbed/controlplane"
)

// Client is the code under test's way into the cluster: a service account with
// exactly some roles, whose every request is audited.
type Client struct {
	// Name is "belay:" and its roles. The journal credits its writes to it.
	Name string

	cell                   *Cell
	account                string
	token                  string
	requests, reads, bytes atomic.Int64

	mu            sync.Mutex
	writes        []Write
	before, after []func(Write) error
	interceptors  []func(*http.Request) error
}

// Client returns a new account, bound to the Roles and ClusterRoles in
// examples/manifests/rbac/<role>.yaml. The namespaces harvester-system,
// longhorn-system and belay-fencing there stand for the cell's.
func (c *Cell) Client(roles ...string) *Client {
	c.t.Helper()
	account := fmt.Sprint("belay-", c.Bed.serial.Add(1))
	return &Client{Name: "belay:" + strings.Join(roles, "+"), cell: c, account: account, token: c.newAccount(account, roles)}
}

// Config is short for Client(roles...).Config().
func (c *Cell) Config(roles ...string) *rest.Config {
	c.t.Helper()
	return c.Client(roles...).Config()
}

// Host is short for Client(roles...).Host().
func (c *Cell) Host(roles ...string) belay.Host {
	c.t.Helper()
	return c.Client(roles...).Host()
}

// Grant binds the account to further roles.
func (c *Client) Grant(roles ...string) {
	c.cell.t.Helper()
	c.cell.grant(c.account, roles)
}

// Config has no rate limit.
func (c *Client) Config() *rest.Config {
	config := c.cell.Bed.Config()
	config.BearerToken, config.UserAgent, config.ContentType = c.token, "belay", "application/json"
	config.Wrap(c.audit)
	return config
}

// Host logs to the cell's journal.
func (c *Client) Host() belay.Host {
	return belay.Host{
		Client: dynamic.NewForConfigOrDie(c.Config()), LonghornNamespace: c.cell.LonghornNamespace,
		Log: funcr.New(func(_, line string) {
			if c.cell.Journal.Notef("%s %s", c.Name, line); strings.Contains(line, "belay panicked") {
				c.cell.t.Errorf("%s %s", c.Name, line)
			}
		}, funcr.Options{}),
	}
}

// Kubeconfig returns a file for a child process. It points at a proxy in this
// one, so the child is audited too.
func (c *Client) Kubeconfig() string {
	c.cell.t.Helper()
	upstream := rest.AnonymousClientConfig(c.cell.Bed.Config())
	transport, err := rest.TransportFor(upstream)
	c.cell.Must(err)
	target, err := url.Parse(upstream.Host)
	c.cell.Must(err)
	quiet := log.New(io.Discard, "", 0)
	proxy := httptest.NewUnstartedServer(&httputil.ReverseProxy{
		Rewrite:       func(r *httputil.ProxyRequest) { r.SetURL(target) },
		Transport:     c.audit(transport),
		FlushInterval: -1,
		ErrorLog:      quiet,
	})
	proxy.EnableHTTP2, proxy.Config.ErrorLog = true, quiet
	proxy.StartTLS()
	c.cell.OnClose(func() { _ = proxy.Config.Close() })

	path := filepath.Join(c.cell.Bed.Dir(), fmt.Sprint("kubeconfig-", c.cell.Bed.serial.Add(1)))
	c.cell.Must(controlplane.WriteKubeconfig(path, &rest.Config{
		Host:            proxy.URL,
		BearerToken:     c.token,
		TLSClientConfig: rest.TLSClientConfig{CAData: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: proxy.Certificate().Raw})},
	}))
	return path
}

// Before adds a hook that runs before each write, dry runs aside. It may block.
// If it returns an error, the write is not sent.
func (c *Client) Before(hook func(Write) error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.before = append(c.before, hook)
}

// After adds a hook that runs once the server has answered a write, dry runs
// aside. If it returns an error, the answer is lost.
func (c *Client) After(hook func(Write) error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.after = append(c.after, hook)
}

// Intercept adds a hook that runs before every request, reads included. If it
// returns an error, the request is not sent. Open watches go on.
func (c *Client) Intercept(hook func(*http.Request) error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.interceptors = append(c.interceptors, hook)
}

// Requests returns how many the client has sent, of any kind.
func (c *Client) Requests() int { return int(c.requests.Load()) }

// Reads returns how many of those were gets or lists.
func (c *Client) Reads() int { return int(c.reads.Load()) }

// Bytes returns how much the client has been sent, watches included.
func (c *Client) Bytes() int { return int(c.bytes.Load()) }

// AwaitQuiet waits until the client has read nothing for three of a kubelet's heartbeats.
func (c *Client) AwaitQuiet() {
	c.cell.t.Helper()
	var reads, beats int
	var last metav1.MicroTime
	c.cell.Eventually(c.Name+" to stop reading", func() error {
		lease, err := c.cell.Kube.CoordinationV1().Leases(corev1.NamespaceNodeLease).Get(c.cell.Context(), c.cell.Nodes[len(c.cell.Nodes)-1], metav1.GetOptions{})
		if err != nil {
			return err
		}
		if now := c.Reads(); now != reads {
			reads, beats = now, 0
		} else if !last.Equal(lease.Spec.RenewTime) {
			beats++
		}
		if last = *lease.Spec.RenewTime; beats <= 3 {
			return fmt.Errorf("it has made %d reads", reads)
		}
		return nil
	})
}
