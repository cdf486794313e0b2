package kube

// Fail names the request behind an error that another client returned, so that
// IsStale and BlockerFor understand it. It returns nil for nil.
func (r Resource[T]) Fail(verb, namespace, name string, err error) error {
	return r.fail(verb, namespace, name, err)
}

// IsGone reports whether the server said that it has no object of that name.
func IsGone(err error, name string) bool { return isGone(err, name) }
