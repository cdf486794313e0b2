package wrangler

import (
	"fmt"

	"github.com/go-logr/logr"
	"github.com/sirupsen/logrus"
)

// newLogger passes belay's log to logrus. What is verbose goes at debug level.
func newLogger(logger *logrus.Logger) logr.Logger {
	return logr.New(sink{logrus.NewEntry(logger)})
}

type sink struct{ entry *logrus.Entry }

func (sink) Init(logr.RuntimeInfo) {}

func (s sink) Enabled(verbosity int) bool { return s.entry.Logger.IsLevelEnabled(levelOf(verbosity)) }

func (s sink) Info(verbosity int, message string, pairs ...any) {
	s.with(pairs).Log(levelOf(verbosity), message)
}

func (s sink) Error(err error, message string, pairs ...any) {
	s.with(pairs).WithError(err).Error(message)
}

func (s sink) WithValues(pairs ...any) logr.LogSink { return sink{s.with(pairs)} }

func (s sink) WithName(name string) logr.LogSink { return s.WithValues("logger", name) }

func (s sink) with(pairs []any) *logrus.Entry {
	fields := logrus.Fields{}
	for i := 0; i+1 < len(pairs); i += 2 {
		fields[fmt.Sprint(pairs[i])] = pairs[i+1]
	}
	return s.entry.WithFields(fields)
}

func levelOf(verbosity int) logrus.Level {
	if verbosity > 0 {
		return logrus.DebugLevel
	}
	return logrus.InfoLevel
}
