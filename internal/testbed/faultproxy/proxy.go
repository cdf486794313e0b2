// Package faultproxy stands on loopback between a client and a test's API server,
// and breaks the connection in the ways that real ones break. It handles JSON
// watches only.
package faultproxy

import (
	"bufio"
	"bytes"
	"encoding/pem"
	"io"
	"log"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"sync"

	"k8s.io/client-go/rest"
)

// Counts are how many requests the proxy has had, and how many faults it made.
type Counts struct {
	Gets, Lists, Watches, Writes, DryRuns int
	// OpenWatches are those that pass events on now.
	OpenWatches int
	// Dropped are watch events that a stall swallowed.
	Dropped, Throttled, LostReplies int
}

// Proxy passes everything on until it is told otherwise.
type Proxy struct {
	server   *httptest.Server
	config   *rest.Config
	target   *url.URL
	upstream http.RoundTripper

	mu             sync.Mutex
	counts         Counts
	watches        map[*stream]bool
	throttle, lose int
	expired        bool
	// healed is nil unless the proxy is partitioned.
	healed chan struct{}
}

// stream is an open watch.
type stream struct {
	stalled bool
	// end takes the last line to send before the watch is closed.
	end chan string
}

// Start returns a proxy to the server of the configuration. It holds no
// credentials: clients bring their own.
func Start(config *rest.Config) (*Proxy, error) {
	target, err := url.Parse(config.Host)
	if err != nil {
		return nil, err
	}
	upstream, err := rest.TransportFor(rest.AnonymousClientConfig(config))
	if err != nil {
		return nil, err
	}
	p := &Proxy{config: rest.CopyConfig(config), target: target, upstream: upstream, watches: map[*stream]bool{}}
	p.server = httptest.NewUnstartedServer(http.HandlerFunc(p.serve))
	p.server.EnableHTTP2, p.server.Config.ErrorLog = true, log.New(io.Discard, "", 0)
	p.server.StartTLS()
	p.config.Host, p.config.ContentType = p.server.URL, "application/json"
	p.config.TLSClientConfig = rest.TLSClientConfig{CAData: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: p.server.Certificate().Raw})}
	return p, nil
}

// Config is the configuration given to Start, pointed at the proxy.
func (p *Proxy) Config() *rest.Config { return rest.CopyConfig(p.config) }

// Close drops every connection.
func (p *Proxy) Close() { _ = p.server.Config.Close() }

// Counts returns the counts so far.
func (p *Proxy) Counts() Counts {
	p.mu.Lock()
	defer p.mu.Unlock()
	counts := p.counts
	for watch := range p.watches {
		if !watch.stalled {
			counts.OpenWatches++
		}
	}
	return counts
}

// StallWatches makes the open watches swallow every event, and never close.
func (p *Proxy) StallWatches() {
	p.locked(func() {
		for watch := range p.watches {
			watch.stalled = true
		}
	})
}

// CutWatches resets the open watches.
func (p *Proxy) CutWatches() { p.locked(func() { p.endWatches("") }) }

// CloseWatches ends the open watches in good order, as a load balancer may.
func (p *Proxy) CloseWatches() { p.locked(func() { p.endWatches("\n") }) }

const gone = `{"type":"ERROR","object":{"kind":"Status","apiVersion":"v1","status":"Failure",` +
	`"message":"too old resource version","reason":"Expired","code":410}}` + "\n"

// ExpireWatches ends the open watches with a 410, and every new one likewise until
// the client has listed again.
func (p *Proxy) ExpireWatches() {
	p.locked(func() {
		p.expired = true
		p.endWatches(gone)
	})
}

func (p *Proxy) endWatches(lastLine string) {
	for watch := range p.watches {
		watch.end <- lastLine
		delete(p.watches, watch)
	}
}

// Throttle answers the next n requests, dry runs aside, with a 429.
func (p *Proxy) Throttle(n int) { p.locked(func() { p.throttle = n }) }

// LoseReplies lets the next n writes that succeed take effect, and resets the
// connection instead of answering.
func (p *Proxy) LoseReplies(n int) { p.locked(func() { p.lose = n }) }

// Partition stalls the open watches and leaves every request unanswered until Heal.
func (p *Proxy) Partition() {
	p.locked(func() { p.healed = make(chan struct{}) })
	p.StallWatches()
}

// Heal ends a partition. What was caught in it is reset.
func (p *Proxy) Heal() {
	p.locked(func() {
		close(p.healed)
		p.healed = nil
		p.endWatches("")
	})
}

func (p *Proxy) locked(change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
}

// fate is what happens to a request before it is passed on.
type fate struct {
	watch, write, throttled, expired bool
	healed                           chan struct{}
}

func (p *Proxy) admit(r *http.Request) fate {
	p.mu.Lock()
	defer p.mu.Unlock()
	f, query := fate{healed: p.healed}, r.URL.Query()
	switch {
	case query.Has("dryRun"):
		p.counts.DryRuns++
		return f
	case r.Method != http.MethodGet:
		p.counts.Writes++
		f.write = true
	case query.Get("watch") == "true":
		p.counts.Watches++
		f.watch, f.expired = true, p.expired
	case query.Has("limit") || query.Has("labelSelector"):
		p.counts.Lists++
		p.expired = false
	default:
		p.counts.Gets++
	}
	if f.throttled = p.throttle > 0; f.throttled {
		p.throttle--
		p.counts.Throttled++
	}
	return f
}

func (p *Proxy) serve(w http.ResponseWriter, r *http.Request) {
	f := p.admit(r)
	w.Header().Set("Content-Type", "application/json")
	switch {
	case f.healed != nil:
		select {
		case <-f.healed:
		case <-r.Context().Done():
		}
		panic(http.ErrAbortHandler)
	case f.throttled:
		// With no Retry-After header, client-go leaves the retry to its caller.
		w.WriteHeader(http.StatusTooManyRequests)
		_, _ = io.WriteString(w, `{"kind":"Status","apiVersion":"v1","status":"Failure","message":"too many requests",`+
			`"reason":"TooManyRequests","details":{"retryAfterSeconds":1},"code":429}`)
		return
	case f.expired:
		_, _ = io.WriteString(w, gone)
		return
	}

	// A client that is refused early sends no more, and the transport would wait for it.
	body, err := io.ReadAll(r.Body)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	out := r.Clone(r.Context())
	if len(body) > 0 {
		out.Body = io.NopCloser(bytes.NewReader(body))
	}
	out.URL.Scheme, out.URL.Host, out.Host, out.RequestURI = p.target.Scheme, p.target.Host, "", ""
	out.Header.Del("Accept-Encoding")
	reply, err := p.upstream.RoundTrip(out)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	defer reply.Body.Close()
	if f.write && reply.StatusCode < http.StatusMultipleChoices && p.loseReply() {
		panic(http.ErrAbortHandler)
	}
	maps.Copy(w.Header(), reply.Header)
	w.WriteHeader(reply.StatusCode)
	if f.watch && reply.StatusCode == http.StatusOK {
		p.relay(w, r, reply.Body)
	} else if _, err := io.Copy(w, reply.Body); err != nil {
		panic(http.ErrAbortHandler)
	}
}

func (p *Proxy) loseReply() (lost bool) {
	p.locked(func() {
		if lost = p.lose > 0; lost {
			p.lose--
			p.counts.LostReplies++
		}
	})
	return lost
}

// relay passes a watch on, an event at a time.
func (p *Proxy) relay(w http.ResponseWriter, r *http.Request, body io.Reader) {
	watch := &stream{end: make(chan string, 1)}
	p.locked(func() { p.watches[watch], watch.stalled = true, p.healed != nil })
	defer p.locked(func() { delete(p.watches, watch) })
	send := func(line string) {
		_, _ = io.WriteString(w, line)
		_ = http.NewResponseController(w).Flush()
	}
	send("")
	for events := lines(body, r.Context().Done()); ; {
		select {
		case <-r.Context().Done():
			return
		case last := <-watch.end:
			if last == "" {
				panic(http.ErrAbortHandler)
			}
			send(last)
			return
		case line, open := <-events:
			var stalled bool
			p.locked(func() {
				if stalled = watch.stalled; stalled && open {
					p.counts.Dropped++
				}
			})
			switch {
			case !stalled && !open:
				return
			case !stalled:
				send(line)
			case !open:
				events = nil
			}
		}
	}
}

func lines(body io.Reader, done <-chan struct{}) <-chan string {
	out := make(chan string)
	go func() {
		defer close(out)
		for reader := bufio.NewReader(body); ; {
			line, err := reader.ReadString('\n')
			if err != nil {
				return
			}
			select {
			case out <- line:
			case <-done:
				return
			}
		}
	}()
	return out
}
