package testbed

import (
	"net/http"
	"testing"
	"time"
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
func (c *Client) Slow(delay time.Duration) {
	c.Intercept(func(request *http.Request) error {
		select {
		case <-request.Context().Done():
			return request.Context().Err()
		case <-time.After(delay):
			return nil
		}
	})
}
