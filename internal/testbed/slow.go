package testbed

import (
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// SlowPatience is Patience for a client that is slow.
const SlowPatience = 3 * Patience

// AtEachDelay runs a long test for a busy API server, and for one that hardly answers.
func AtEachDelay(t *testing.T, test func(t *testing.T, delay time.Duration)) {
	Long(t)
	t.Parallel()
	for _, delay := range []time.Duration{300 * time.Millisecond, 1500 * time.Millisecond} {
		t.Run(delay.String(), func(t *testing.T) {
			t.Parallel()
			test(t, delay)
		})
	}
}

// Slow delays each of the client's requests.
func (c *Client) Slow(delay time.Duration) { c.slow(delay, func(*http.Request) bool { return true }) }

// SlowLists delays each list across the cluster, as a large one does.
func (c *Client) SlowLists(delay time.Duration) { c.slow(delay, IsClusterList) }

// IsClusterList recognises /api/v1/RESOURCE and /apis/GROUP/VERSION/RESOURCE.
func IsClusterList(request *http.Request) bool {
	path := strings.Replace(request.URL.Path, "/api/", "/apis//", 1)
	return request.Method == http.MethodGet && strings.Count(path, "/") == 4 && !request.URL.Query().Has("watch")
}

func (c *Client) slow(delay time.Duration, affects func(*http.Request) bool) {
	c.Intercept(func(request *http.Request) error {
		if !affects(request) {
			return nil
		}
		select {
		case <-request.Context().Done():
			return request.Context().Err()
		case <-time.After(delay):
			return nil
		}
	})
}

// Limited is Host with client-go's default limit of five requests a second.
func (c *Client) Limited() belay.Host {
	config, host := c.Config(), c.Host()
	config.QPS, config.Burst = rest.DefaultQPS, rest.DefaultBurst
	host.Client = dynamic.NewForConfigOrDie(config)
	return host
}

// CountBytes adds the size of each answer to the total, as it is read.
func CountBytes(total *atomic.Int64, next http.RoundTripper) http.RoundTripper {
	return standin.RoundTripper(func(request *http.Request) (*http.Response, error) {
		response, err := next.RoundTrip(request)
		if err == nil {
			response.Body = countedBody{response.Body, total}
		}
		return response, err
	})
}

type countedBody struct {
	io.ReadCloser
	total *atomic.Int64
}

func (b countedBody) Read(into []byte) (int, error) {
	n, err := b.ReadCloser.Read(into)
	b.total.Add(int64(n))
	return n, err
}
