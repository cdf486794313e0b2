// Package retry repeats requests that failed for a passing reason.
package retry

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v4"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/clock"

	"github.com/belay-k8s/belay/internal/kube"
)

const (
	firstPause   = 50 * time.Millisecond
	longestPause = 2 * time.Second
)

// Do calls try until it succeeds, fails for a reason that is not Transient, or
// the next pause would overrun the budget. If ctx ends, the error wraps both its
// cause and the last failure.
func Do(ctx context.Context, clk clock.Clock, budget time.Duration, try func(context.Context) error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	started, pauses := clk.Now(), NewBackoff(clk)
	for {
		err := try(ctx)
		if err == nil {
			return nil
		}
		if ctx.Err() == nil {
			pause := pauses.Next(err)
			if !Transient(err) || clk.Since(started)+pause > budget {
				return err
			}
			if Sleep(ctx, clk, pause) {
				continue
			}
		}
		if cause := context.Cause(ctx); !errors.Is(err, cause) {
			return fmt.Errorf("%w; last failure: %w", cause, err)
		}
		return err
	}
}

// Transient reports whether the same request may well succeed in a moment. A
// denial never is, whatever its status code.
func Transient(err error) bool {
	if kube.IsDenied(err) {
		return false
	}
	var status apierrors.APIStatus
	if errors.As(err, &status) {
		code := status.Status().Code
		return code == http.StatusTooManyRequests || code == http.StatusRequestTimeout || code >= http.StatusInternalServerError
	}
	var network net.Error
	if errors.As(err, &network) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return true
	}
	// HTTP/2 fails in the middle of a reply with errors of types that we cannot import.
	return err != nil && (strings.Contains(err.Error(), "stream error: stream ID") || strings.Contains(err.Error(), "http2: "))
}

// Refused reports whether the server will go on refusing the request until
// someone changes the cluster: it is not allowed, or its namespace is missing.
func Refused(err error) bool {
	return apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err) || apierrors.IsNotFound(err) || kube.IsDenied(err)
}

// Backoff yields growing pauses with jitter, without end. It is for one
// goroutine.
type Backoff struct{ pauses *backoff.ExponentialBackOff }

// NewBackoff starts at the shortest pause.
func NewBackoff(clk clock.PassiveClock) Backoff {
	return Backoff{backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(firstPause),
		backoff.WithMultiplier(2),
		backoff.WithMaxInterval(longestPause),
		backoff.WithMaxElapsedTime(0),
		backoff.WithClockProvider(clk),
	)}
}

// Next returns the pause after the failure, on top of any Retry-After in it, so
// that clients told the same figure do not come back together.
func (b Backoff) Next(failure error) time.Duration {
	seconds, _ := apierrors.SuggestsClientDelay(failure)
	return time.Duration(seconds)*time.Second + b.pauses.NextBackOff()
}

// Reset goes back to the shortest pause.
func (b Backoff) Reset() { b.pauses.Reset() }

// Sleep waits on the clock, and reports false if ctx ended first.
func Sleep(ctx context.Context, clk clock.Clock, pause time.Duration) bool {
	timer := clk.NewTimer(pause)
	defer timer.Stop()
	select {
	case <-ctx.Done():
		return false
	case <-timer.C():
		return true
	}
}
